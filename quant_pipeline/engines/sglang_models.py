"""What SGLang's classes for particular models can't load, as found by running its loader."""

from quant_pipeline.checkpoint.config import Config, has_experts, text_config
from quant_pipeline.engines.architectures import Models, any_model, architecture, one_of
from quant_pipeline.engines.contract import (
    COMPRESSED_TENSORS,
    MODELOPT,
    PLAIN_FP8,
    Alias,
    Exclusion,
    MixLimit,
    MtpLayer,
    Rejects,
    built_unquantized,
)
from quant_pipeline.engines.mix import Mix, weights_of
from quant_pipeline.formats.scheme import FP8, FP8_ROWS, INT4_AWQ, MXFP4, MXFP8, NVFP4, WEIGHTS

LAYERS = "SGLang 1.0.1, srt/layers/quantization/"
MODELS = "SGLang 1.0.1, srt/models/"
DEEPSEEK = f"{MODELS}deepseek_common/deepseek_weight_loader.py"

_DEEPSEEK = one_of("deepseek_v2", "deepseek_v3", "deepseek_v32")
_LIKE_DEEPSEEK_V3 = one_of("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "kimi_k25")
# These always load their shared experts as more routed experts.
_ALWAYS_FUSES = one_of("glm4_moe", "glm4v_moe", "glm5_next")
_MAY_FUSE = one_of("glm4_moe_lite", "minimax_m3_sparse", "qwen3_next")
_MINICPM_V = one_of("minicpmv4_6", "minicpmv4_7")
_QWEN3_VL = one_of("qwen3_vl", "qwen3_vl_moe")
_MINIMAX_M3 = one_of("minimax_m3_sparse")
_DEEPSEEK_V4 = one_of("deepseek_v4")
# From the published names of the layers that DeepSeek-V4's class can quantize, to its own.
_V4_NAMES = {
    r"\.attn\.(wq_a|wkv)$": ".self_attn.wqkv_a",
    r"\.attn\.(?=w[qo]_b|indexer\.wq_b)": ".self_attn.",
    r"\.ffn\.shared_experts\.w(1|3|13)$": ".mlp.shared_experts.gate_up_proj",
    r"\.ffn\.shared_experts\.w2$": ".mlp.shared_experts.down_proj",
    r"\.ffn\.experts": ".mlp.experts",
    r"^(?=layers\.\d+\.(self_attn|mlp)\.)": "model.",
}
_DECODER = r"^(model\.language_model|language_model\.model)\."
# ModelOpt's layout lists whole names, so it needs the place at which each class builds a module.
_PLACES = (
    (one_of("glm4v", "glm_ocr", "llava", "mistral3", "cohere2_vision"), _DECODER, "model."),
    (one_of("glm4v_moe"), _DECODER, "language_model."),
    # This class rewrites the config's entries: it moves the decoder, which a glob escapes, and it
    # appends `_proj` to `qkv`.
    (_QWEN3_VL, _DECODER, "*language_model."),
    (_QWEN3_VL, r"\.qkv_proj$", ".qkv"),
    (one_of("glm4v", "glm4v_moe", "glm_ocr"), r"^model\.visual$", "visual"),
    (one_of("gemma4"), r"\.experts", ".moe.experts"),
    (one_of("kimi_linear"), r"\.block_sparse_moe\.", ".mlp."),
)
_FUSED = "loads this model's shared experts as more routed experts, so both need the same format"
_WITH_MANY_SCALES = tuple(weights for weights in WEIGHTS if weights is not FP8)


def _may_fuse_shared_experts(config: Config) -> bool:
    """Whether the class fuses them, unless it notices that their format differs."""
    text = text_config(config)
    has_shape = (text.get("n_routed_experts"), text.get("n_shared_experts")) == (256, 1)
    return _MAY_FUSE(config) or (_LIKE_DEEPSEEK_V3(config) and has_shape)


def fuses_shared_experts(config: Config) -> bool:
    return _ALWAYS_FUSES(config) or _may_fuse_shared_experts(config)


def _misses_latent_cache_scales(config: Config) -> bool:
    """DeepSeek's loader finds them only under ModelOpt's names."""
    method = str((config.get("quantization_config") or {}).get("quant_method"))
    return (_DEEPSEEK(config) or _LIKE_DEEPSEEK_V3(config)) and not method.startswith(MODELOPT)


def _scales_rope(config: Config) -> bool:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return rope.get("rope_type", rope.get("type", "default")) != "default"


def _never_loads(model: Models, reason: str, file: str, inferred: bool = False) -> MixLimit:
    return MixLimit(lambda mix: True, reason, f"{MODELS}{file}", model, inferred=inferred)


# transformers' config class gives it rotary parameters for each kind of layer, on which it fails.
NEEDS_REMOTE_CODE = one_of("mimo_v2_flash")
MTP_LAYER = MtpLayer(
    "model.decoder",
    f"{MODELS}deepseek_nextn.py and glm4_moe_nextn.py",
    unquantized_with=((MODELOPT, NVFP4),),
    translated=((_DEEPSEEK, "model.layers.61"),),
)
ALIASES = (
    Alias(any_model, r"\.fused_qkv_a_proj$", ".fused_qkv_a_proj_with_mqa", DEEPSEEK),
    Alias(_MINICPM_V, r"model\.vision_tower", "vpm", f"{MODELS}minicpmv.py"),
    Alias(_MINICPM_V, r"model\.merger", "resampler", f"{MODELS}minicpmv.py"),
    Alias(_MINIMAX_M3, r"\.index_[qk]_proj$", ".index_qkv_proj", f"{MODELS}minimax_m3.py"),
    Alias(one_of("hy_v3"), r"^(?=model\.layers\.)", ".", f"{MODELS}hunyuan_v3.py", optional=True),
    # The projector's layers are built with an empty name.
    Alias(one_of("lfm2_vl"), r"^model\.multi_modal_projector$", "", f"{MODELS}lfm2_vl.py"),
    *(
        Alias(_DEEPSEEK_V4, old, new, f"{MODELS}deepseek_v4.py", (COMPRESSED_TENSORS, MODELOPT))
        for old, new in _V4_NAMES.items()
    ),
    *(Alias(*place, MODELS, (MODELOPT,), optional=True) for place in _PLACES),
)
KV_CACHES = (
    (
        _misses_latent_cache_scales,
        Rejects("ignores this model's KV cache scales, and uses 1 instead", DEEPSEEK),
    ),
)
MIX_LIMITS = (
    MixLimit(
        lambda mix: mix.quantizes_mtp and weights_of(mix.schemes) == {NVFP4},
        "builds the MTP layer unquantized if this layout holds only NVFP4",
        f"{MTP_LAYER.source} and qwen3_5_mtp.py",
        layouts=(MODELOPT,),
    ),
    MixLimit(lambda mix: bool(mix.unlike_experts), _FUSED, f"{MODELS}glm4_moe.py", _ALWAYS_FUSES),
    # In this layout it notices only that one of the two is unquantized.
    MixLimit(
        lambda mix: bool(mix.unlike_experts) and all(map(all, mix.unlike_experts)),
        _FUSED,
        f"{LAYERS}compressed_tensors/compressed_tensors.py",
        _may_fuse_shared_experts,
        layouts=(COMPRESSED_TENSORS,),
    ),
    # In these it notices a difference only if there is nvfp4.
    MixLimit(
        lambda mix: bool(mix.unlike_experts) and NVFP4 not in weights_of(mix.schemes),
        _FUSED,
        f"{LAYERS}modelopt_quant.py and fp8.py",
        _may_fuse_shared_experts,
        layouts=(MODELOPT, PLAIN_FP8),
    ),
    MixLimit(
        lambda mix: any(mix.experts),
        "runs this model's routed experts without their scales",
        f"{MODELS}afmoe.py",
        one_of("afmoe"),
    ),
    MixLimit(
        lambda mix: any(mix.experts),
        "loads separate experts only into this model's multimodal class",
        f"{MODELS}llama4.py",
        lambda config: architecture(config) == "Llama4ForCausalLM",
    ),
    MixLimit(
        lambda mix: weights_of(mix.schemes) != {FP8_ROWS},
        "reads this model in this layout only in fp8_dynamic",
        f"{MODELS}beam.py",
        one_of("beam"),
        layouts=(COMPRESSED_TENSORS,),
    ),
    MixLimit(
        lambda mix: any(s.weights.kind is not NVFP4 or not s.inputs for s in mix.schemes),
        "reads this model in this layout only in nvfp4",
        f"{MODELS}beam.py and muse_spark.py",
        one_of("beam", "muse_spark"),
        layouts=(MODELOPT,),
    ),
    MixLimit(
        lambda mix: True,
        "reads this model only in nvfp4, in ModelOpt's layout",
        f"{MODELS}muse_spark.py",
        one_of("muse_spark"),
        layouts=(COMPRESSED_TENSORS,),
    ),
    MixLimit(
        lambda mix: any(mix.experts),
        "loads this model's routed experts only unquantized",
        f"{MODELS}zaya.py",
        one_of("zaya"),
    ),
    MixLimit(
        lambda mix: weights_of(mix.schemes) != {MXFP8},
        "looks for this model's scales under the names that they have in mxfp8",
        f"{MODELS}hunyuan_v4.py",
        one_of("hy_v4"),
        layouts=(COMPRESSED_TENSORS, MODELOPT),
    ),
    MixLimit(
        lambda mix: True,
        "builds this model's projector quantized, under no name that a config could exclude",
        f"{MODELS}lfm2_vl.py",
        one_of("lfm2_vl"),
        layouts=(MODELOPT, PLAIN_FP8),
    ),
    MixLimit(
        lambda mix: any(mix.experts),
        "loads this model's routed experts only from stacked tensors",
        f"{MODELS}step3p5.py",
        one_of("step3p5", "step3p7"),
        layouts=(COMPRESSED_TENSORS, MODELOPT),
        # NVIDIA's release in ModelOpt's layout has them stacked.
        inferred=True,
    ),
    MixLimit(
        Mix.is_mixed,
        "doesn't find this model's fused attention layers in a mix of formats in this layout",
        f"{MODELS}qwen3_vl.py",
        _QWEN3_VL,
        layouts=(MODELOPT,),
        inferred=True,
    ),
    MixLimit(
        lambda mix: bool(mix.unlike_experts or mix.searched) or mix.is_mixed(),
        "builds this model's shared experts without a name, so all layers need the same format",
        f"{MODELS}kimi_linear.py",
        one_of("kimi_linear"),
        inferred=True,
    ),
    _never_loads(
        lambda config: one_of("cohere2_vision")(config) and not has_experts(config),
        "has a class for this model only if its decoder has experts",
        "cohere2_vision.py",
    ),
    _never_loads(
        lambda config: one_of("longcat_flash")(config) and not _scales_rope(config),
        "fails to build this model unless its config has a `rope_scaling`",
        "longcat_flash.py",
    ),
    _never_loads(
        lambda config: NEEDS_REMOTE_CODE(config) and "auto_map" not in config,
        "reads this model's config only with the model's own code, which the config doesn't name",
        "mimo_v2.py",
    ),
    _never_loads(
        one_of("DiffusionGemmaForBlockDiffusion"),
        "loads this model only unquantized",
        "gemma4_diffusion.py",
    ),
    # A publisher's own checkpoint of these does load.
    _never_loads(
        one_of("cosmos3_edge"),
        "looks for this model's weights only in the subfolders of its release",
        "cosmos3_edge.py",
        inferred=True,
    ),
    _never_loads(
        one_of("inkling", "inkling2"),
        "reads this model only with its publisher's own quantization config",
        "inkling2.py and inkling_common/quantization/config.py",
        inferred=True,
    ),
)
EXCLUSIONS = (
    # It loads their per-tensor scales only if they have no axes, and transformers only with one.
    Exclusion(
        any_model,
        (FP8, NVFP4),
        "*.q_a_proj",
        "concatenates the per-tensor scales of q_a_proj and kv_a_proj_with_mqa, and then fails",
        DEEPSEEK,
        loads=(FP8, NVFP4),
    ),
    Exclusion(
        any_model,
        (NVFP4, MXFP4),
        "*.kv_b_proj",
        "cuts the absorbed weights of latent attention from kv_b_proj without unpacking it",
        DEEPSEEK,
    ),
    Exclusion(
        one_of("llama4"),
        _WITH_MANY_SCALES,
        "*language_model*.self_attn.[qk]_proj",
        "reorders this layer's rows for its rotary embedding, but not its scales or packed codes",
        f"{MODELS}mllama4.py",
    ),
    Exclusion(
        one_of("gpt_bigcode"),
        _WITH_MANY_SCALES,
        "*.c_attn",
        "gives the keys and values the scales of the queries",
        f"{MODELS}gpt_bigcode.py",
    ),
    Exclusion(
        lambda config: bool(text_config(config).get("num_kv_shared_layers")),
        (FP8, NVFP4),
        "*.self_attn.q_proj",
        "takes the largest of three scales for this layer, and leaves two unset where layers share "
        "a KV cache",
        f"{MODELS}gemma4_causal.py",
    ),
    built_unquantized("*.gate.wg", f"{MODELS}hunyuan.py"),
    Exclusion(
        _DEEPSEEK_V4,
        (FP8, NVFP4, MXFP4, INT4_AWQ),
        "*.wq_a",
        "joins this layer with wkv only if neither has packed weights or a per-tensor scale",
        f"{MODELS}deepseek_v4.py",
    ),
    Exclusion(
        one_of("qwen3_next"),
        (NVFP4,),
        "*.self_attn.q_proj",
        "builds this layer unquantized in ModelOpt's nvfp4, whatever the config says",
        f"{MODELS}qwen3_next.py",
        loads=(NVFP4,),
    ),
    # ModelOpt's layout keeps the name `weight`, and loads.
    Exclusion(
        one_of("mimo_v2_flash"),
        (NVFP4, MXFP4, INT4_AWQ),
        "*.self_attn.o_proj",
        "looks for this layer's `weight`, and fails if that is stored as `weight_packed`",
        f"{MODELS}mimo_v2.py",
        inferred=True,
    ),
    Exclusion(
        _MINIMAX_M3,
        (FP8, NVFP4),
        "*.index_q_proj",
        "takes the largest of three scales for the indexer, and leaves that of its values unset",
        f"{MODELS}minimax_m3.py",
    ),
    built_unquantized("*.compressor.w*", f"{MODELS}deepseek_v4.py", _DEEPSEEK_V4),
    built_unquantized("*_hyper_connection.*", f"{MODELS}qwen4_exp.py", one_of("qwen4_exp")),
    built_unquantized("*.mamba.*_proj", f"{MODELS}falcon_h1.py", one_of("falcon_h1")),
    built_unquantized("*.self_attn.*_proj", MODELS, one_of("olmo", "stablelm")),
)
