"""What TensorRT-LLM's class and weight mapper for each model family can load.

Paths are relative to `tensorrt_llm/_torch/models/`. Where NVIDIA publishes a family in NVFP4, an
exclusion here is also one of NVIDIA's, and docs/architectures.md explains the remaining ones.
"""

from quant_pipeline.checkpoint.config import Config, is_dense_qwen3_5, is_qwen3_5
from quant_pipeline.engines.architectures import ORDINARY, Models, one_of
from quant_pipeline.engines.contract import (
    COMPRESSED_TENSORS,
    MODELOPT,
    Alias,
    Exclusion,
    MixLimit,
    Placeholder,
    built_unquantized,
    experts_in,
    heads_other_than,
)
from quant_pipeline.engines.mix import Mix, weights_of
from quant_pipeline.formats.scheme import (
    FP8,
    FP8_BLOCKS,
    FP8_ROWS,
    INT4_AWQ,
    MXFP4,
    MXFP8,
    NVFP4,
    WEIGHTS,
    Quantizer,
    Scheme,
)

MAPPER = "TensorRT-LLM 035555b3, checkpoints/hf/weight_mapper.py"
QWEN_MAPPER = "TensorRT-LLM 0c5938d9, checkpoints/hf/qwen3_5_weight_mapper.py"
QWEN = "TensorRT-LLM 00620eb0, modeling_qwen3_5.py"
OLD_QWEN_MAPPER = "TensorRT-LLM#14561, and pull requests #13716, #14579 and #15067"
DEEPSEEK = "TensorRT-LLM (undated), modeling_deepseekv3.py"
GLM = "TensorRT-LLM 04f69cda, modeling_glm.py"
KIMI = "TensorRT-LLM 010373d3, modeling_kimi_k25.py"
MINIMAX = "TensorRT-LLM 099929cb, modeling_minimaxm2.py"
NEMOTRON_MAPPER = "TensorRT-LLM 05b033ac, checkpoints/hf/nemotron_h_weight_mapper.py"
GEMMA = "TensorRT-LLM 008de05e, modeling_gemma4.py"
GEMMA_WRAPPER = "TensorRT-LLM 001a6a01, modeling_gemma4mm.py"
LLAMA = "TensorRT-LLM 00966934, modeling_llama.py"
HEAD = "TensorRT-LLM (undated), modeling_utils.py, and pull request #16833"

# GLM-5 and Kimi K2 run in DeepSeek-V3's class.
_DEEPSEEK = ("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "kimi_k25")
STUDIED = one_of(*ORDINARY, *_DEEPSEEK, "glm4_moe", "minimax_m2", "nemotron_h", "gemma4", "llama4")

_is_deepseek, _is_glm = one_of(*_DEEPSEEK), one_of("glm4_moe")
_is_gemma, _is_llama4, _is_nemotron = one_of("gemma4"), one_of("llama4"), one_of("nemotron_h")
_NVFP4A16 = Scheme("", NVFP4)


def _all_but(*weights: Quantizer) -> tuple[Quantizer, ...]:
    return tuple(other for other in WEIGHTS if other not in weights)


def _replicated_kv(model: Models, weights: tuple[Quantizer, ...], source: str) -> Exclusion:
    return Exclusion(
        model,
        weights,
        "*.k_proj",
        "replicates the KV heads when --tp exceeds their number, but not their scales in this "
        "format",
        source,
        loads=(FP8_BLOCKS,),
        if_kv_replicated=True,
    )


def _has_no_own_kv_replication(config: Config) -> bool:
    return not _is_nemotron(config) and not _is_glm(config)


def _no_mixes(model: Models, reason: str, source: str, inferred: bool = False) -> MixLimit:
    return MixLimit(Mix.is_mixed, reason, source, model, (MODELOPT,), inferred=inferred)


_IN_PROJ = Exclusion(
    is_qwen3_5,
    WEIGHTS,
    "*.linear_attn.in_proj_*",
    "splits Qwen3.5's in_proj_qkv by rows, which fails on NVFP4's global scale and on int4's "
    "packed rows, and may dequantize the in_proj layers of a mix",
    f"{QWEN_MAPPER}, and TensorRT-LLM#16075",
    loads=(FP8, FP8_ROWS, FP8_BLOCKS, MXFP4, MXFP8),
)

EXCLUSIONS = (
    _IN_PROJ,
    _replicated_kv(_has_no_own_kv_replication, _all_but(FP8, NVFP4), MAPPER),
    _replicated_kv(_is_glm, _all_but(FP8), GLM),
    _replicated_kv(_is_nemotron, (FP8_BLOCKS, INT4_AWQ), NEMOTRON_MAPPER),
    Exclusion(
        _is_deepseek,
        WEIGHTS,
        "*.self_attn.kv_b_proj",
        "splits kv_b_proj by head as it loads it, and follows only DeepSeek's own FP8 scales",
        DEEPSEEK,
        loads=(FP8_BLOCKS,),
    ),
    Exclusion(
        _is_deepseek,
        WEIGHTS,
        "*.self_attn.kv_a_proj_with_mqa",
        "concatenates q_a_proj, kv_a_proj_with_mqa and any indexer's wk itself, and drops the "
        "scales of most formats",
        DEEPSEEK,
        loads=(FP8_BLOCKS, NVFP4),
    ),
    Exclusion(
        _is_deepseek,
        WEIGHTS,
        "*.self_attn.indexer.*",
        "needs the sparse attention indexer in the dtype of kv_a_proj_with_mqa",
        DEEPSEEK,
        inferred=True,
        loads=(FP8_BLOCKS,),
    ),
    Exclusion(
        _is_nemotron,
        (FP8_BLOCKS, INT4_AWQ),
        "*.mixer.in_proj",
        "reorders the rows of Mamba's in_proj, which needs one row of codes and scales per output",
        NEMOTRON_MAPPER,
    ),
    Exclusion(
        _is_gemma,
        WEIGHTS,
        "*.self_attn.q_proj",
        "builds q_proj unquantized in Gemma 4's layers that share a KV cache, and up to 1.3.0rc22 "
        "loses v_proj's scales in the layers whose keys and values are equal",
        f"{GEMMA}, and TensorRT-LLM#16867",
        inferred=True,
    ),
    built_unquantized("*.per_layer_input_gate", GEMMA, _is_gemma),
    built_unquantized("*.per_layer_projection", GEMMA, _is_gemma),
)

MIX_LIMITS = (
    MixLimit(
        lambda mix: mix.quantizes_mtp and weights_of(mix.schemes) != {FP8_BLOCKS},
        "is known to load a quantized MTP layer only in a checkpoint that is all block FP8",
        DEEPSEEK,
        inferred=True,
    ),
    MixLimit(
        heads_other_than(FP8, NVFP4),
        "is known to read a quantized lm_head only in fp8, nvfp4 or nvfp4a16",
        HEAD,
    ),
    MixLimit(
        lambda mix: mix.head is not None and mix.head.inputs is not None,
        "keeps Qwen3.5's lm_head quantized only in nvfp4a16, and drops other formats' scales",
        "TensorRT-LLM, pull request #17728",
        model=is_qwen3_5,
    ),
    MixLimit(
        lambda mix: mix.is_mixed() and any(map(_NVFP4A16.is_like, mix.schemes)),
        "runs the nvfp4a16 layers of a Qwen3.5 mix with 4-bit activations on a B200 or B300, and "
        "they have no input scale",
        QWEN,
        model=is_qwen3_5,
        layouts=(MODELOPT,),
        gpus=(10.0, 10.3),
        unless_stored="input_scale",
    ),
    MixLimit(
        lambda mix: True,
        "finds Qwen3.5's MTP layer in an exclusion list only by ModelOpt's patterns",
        QWEN,
        model=is_qwen3_5,
        layouts=(COMPRESSED_TENSORS,),
        inferred=True,
    ),
    _no_mixes(_is_glm, "rejects a mix of formats in GLM-4's class", GLM),
    _no_mixes(
        one_of("kimi_k25", "gemma4"),
        "renames this model's layers in the exclusion list, but not in a mix of formats",
        f"{KIMI}; {GEMMA_WRAPPER}",
        inferred=True,
    ),
    MixLimit(
        lambda mix: not weights_of(mix.experts) <= {FP8, NVFP4, MXFP8},
        "is known to map the scales of Nemotron's ungated experts only in fp8, nvfp4 and mxfp8",
        NEMOTRON_MAPPER,
        model=_is_nemotron,
        inferred=True,
    ),
    MixLimit(
        experts_in(INT4_AWQ),
        "expects DeepSeek's int4 experts under the names that its own conversion script writes",
        DEEPSEEK,
        model=_is_deepseek,
        inferred=True,
    ),
    MixLimit(
        lambda mix: bool(weights_of(mix.experts)),
        "reads Llama 4's experts only as one stacked tensor a layer, and not one by one",
        LLAMA,
        model=_is_llama4,
    ),
)

ALIASES = (
    Alias(is_dense_qwen3_5, r"\.mlp\.", ".mlp.mlp.", QWEN),
    Alias(_is_gemma, r"\.experts", ".moe.experts", GEMMA),
    Alias(_is_llama4, r"language_model\.", "", LLAMA),
)

# What differs in 1.3.0rc15.
OLD_MIX_LIMITS = (
    MixLimit(heads_other_than(), "builds lm_head unquantized, and so drops its scale", HEAD),
    _no_mixes(
        _is_deepseek,
        "rejects a mix of formats in DeepSeek-V3's class",
        "TensorRT-LLM, pull request #18393",
    ),
    _no_mixes(
        one_of("qwen3_moe", "minimax_m2"),
        "builds this model's experts unquantized in a mix of formats",
        f"{MINIMAX}, and pull request #15485",
        inferred=True,
    ),
)
OLD_EXCLUSIONS = (
    Exclusion(
        is_qwen3_5,
        (FP8, MXFP4, MXFP8),
        _IN_PROJ.glob,
        "packs the scales of Qwen3.5's in_proj layers only if they are FP8 block scales",
        OLD_QWEN_MAPPER,
        inferred=True,
    ),
)
OLD_PLACEHOLDERS = (
    Placeholder(
        is_qwen3_5,
        "weight_scale_2",
        "renames weight_scale to weight_scale_inv, as if it held FP8 block scales, in every "
        "Qwen3.5 module that has no weight_scale_2",
        OLD_QWEN_MAPPER,
    ),
)
