"""The contract and server command of TensorRT-LLM's PyTorch backend.

The entries cite commits, because the source of a numbered version was not available. The command's
flags are spelled so that both 1.2 and 1.3 accept them.
"""

import json
from dataclasses import replace
from pathlib import Path

from quant_pipeline.checkpoint.names import experts_name, fused_name
from quant_pipeline.engines import matching
from quant_pipeline.engines import trtllm_models as models
from quant_pipeline.engines.contract import (
    COMPRESSED_TENSORS,
    MODELOPT,
    PLAIN_FP8,
    PLAIN_MXFP4,
    ConfigLimit,
    Contract,
    MixLimit,
    Rejects,
    Serves,
    experts_in,
    only_methods,
)
from quant_pipeline.engines.server import Launch, Server
from quant_pipeline.formats.scheme import (
    FP8,
    FP8_BLOCKS,
    FP8_INV,
    FP8_ROWS,
    INT4_AWQ,
    INT4_BYTES,
    MXFP4,
    MXFP8,
    NVFP4,
    NVFP4_AWQ,
    W4A8_AWQ,
    W4A8_MXFP4,
    Scheme,
)

CONFIG = "TensorRT-LLM 00458fc2, _torch/model_config.py"
LINEAR = "TensorRT-LLM 00bbf71e, _torch/modules/linear.py"
SUPPORT = "TensorRT-LLM 03e27c7d, docs/source/features/quantization.md"
CT_CONFIG = "TensorRT-LLM (undated), models/quant_config_utils.py"
HF_CONFIG = "TensorRT-LLM (undated), load_hf_quant_config in _torch/model_config.py"
EXPERTS = "TensorRT-LLM 00611fb8, _torch/modules/fused_moe/quantization.py"

_ONLY_BLOCKS = Rejects("reads this layout only with block scales", HF_CONFIG)
_NOT_PARSED = Rejects("does not parse this scheme in compressed-tensors' layout", CT_CONFIG)

_CURRENT = Contract(
    name="trtllm",
    version="1.4.0rc1",
    studied=models.STUDIED,
    schemes={
        MODELOPT: {
            FP8: Serves(SUPPORT, lowest_gpu=8.9),
            FP8_ROWS: Serves(SUPPORT, lowest_gpu=9.0),
            FP8_BLOCKS: Serves(
                CONFIG,
                lowest_gpu=9.0,
                doubt="accepts FP8_PB_WO only in lower case in older versions",
                needs_bfloat16=True,
            ),
            NVFP4: Serves(SUPPORT, lowest_gpu=10.0),
            Scheme("", NVFP4): Serves(
                models.QWEN, lowest_gpu=8.0, doubt="has weight-only NVFP4 only in recent versions"
            ),
            NVFP4_AWQ: Serves(LINEAR, lowest_gpu=10.0),
            INT4_AWQ: Serves(SUPPORT, lowest_gpu=8.0, highest_gpu=9.0),
            W4A8_AWQ: Serves(LINEAR, lowest_gpu=8.9, highest_gpu=9.0, group=128),
            W4A8_MXFP4: Serves(SUPPORT, lowest_gpu=10.0),
            MXFP8: Serves(
                CONFIG,
                lowest_gpu=10.0,
                doubt="parses mxfp8, but older versions have no kernel for it",
            ),
        },
        COMPRESSED_TENSORS: {
            FP8: Rejects(
                "reads this layout's fp8 only with per-channel or block scales", CT_CONFIG
            ),
            FP8_ROWS: Serves(CT_CONFIG, lowest_gpu=9.0),
            FP8_BLOCKS: Serves(CT_CONFIG, lowest_gpu=9.0, needs_bfloat16=True),
            Scheme("", NVFP4): _NOT_PARSED,
            INT4_AWQ: _NOT_PARSED,
            INT4_BYTES: _NOT_PARSED,
            MXFP8: _NOT_PARSED,
        },
    },
    fallback_layouts=(PLAIN_FP8, PLAIN_MXFP4),
    foreign_schemes={
        PLAIN_MXFP4: {MXFP4: Serves(HF_CONFIG, lowest_gpu=9.0)},
        PLAIN_FP8: {
            FP8: _ONLY_BLOCKS,
            FP8_INV: _ONLY_BLOCKS,
            FP8_BLOCKS: Serves(SUPPORT, lowest_gpu=9.0, partial_blocks=True),
        },
    },
    config_limits=(
        only_methods("modelopt compressed-tensors fp8 mxfp4 mxfp8 nvfp4", HF_CONFIG),
        ConfigLimit(
            lambda config: (
                config["quant_method"] == PLAIN_FP8
                and config.get("weight_block_size") not in (None, [128, 128])
            ),
            "supports only FP8 blocks of 128 by 128",
            HF_CONFIG,
        ),
    ),
    mixes={MODELOPT: lambda weights: True},
    mixes_source=CONFIG,
    excludes=dict.fromkeys(
        (MODELOPT, COMPRESSED_TENSORS, PLAIN_FP8, PLAIN_MXFP4), matching.glob_regex_or_parent
    ),
    excludes_source="TensorRT-LLM (undated), models/modeling_utils.py",
    rotation=Rejects("never reads transform_config, so it would skip the rotation", CT_CONFIG),
    kv_cache=Serves(
        LINEAR, lowest_gpu=8.9, doubt="appears to use 1 in place of an FP8 KV cache's scales"
    ),
    int4_groups=(64, 128),
    asserts_one_input_scale=True,
    never_quantizes=dict.fromkeys((MODELOPT, COMPRESSED_TENSORS, PLAIN_FP8), ("router",)),
    reads_pre_quant_scale=True,
    mix_limits=(
        MixLimit(
            experts_in(FP8_ROWS), "has no kernel for experts with per-channel scales", EXPERTS
        ),
        MixLimit(
            experts_in(FP8_BLOCKS),
            "looks for experts' block scales only as weight_scale_inv, and runs without them",
            EXPERTS,
            layouts=(COMPRESSED_TENSORS, MODELOPT),
        ),
        MixLimit(
            lambda mix: any(s and s.is_like(Scheme("", INT4_AWQ)) for s in mix.experts),
            "has no weight-only int4 kernel for experts, and mistakes them for W4A8",
            "TensorRT-LLM (nine undated revisions), _torch/modules/fused_moe/fused_moe_cutlass.py",
        ),
        *models.MIX_LIMITS,
    ),
    exclusions=models.EXCLUSIONS,
    aliases=models.ALIASES,
)

# The contract for 1.3.0rc15, and for later release candidates up to the first one that should
# include pull request #15067.
_RC15 = replace(
    _CURRENT,
    version="1.3.0rc15",
    excludes=dict.fromkeys(_CURRENT.excludes, matching.glob),
    mix_limits=(*_CURRENT.mix_limits, *models.OLD_MIX_LIMITS),
    exclusions=(*_CURRENT.exclusions, *models.OLD_EXCLUSIONS),
    placeholders=models.OLD_PLACEHOLDERS,
)

CONTRACT = replace(_CURRENT, before={"1.3.0rc22": _RC15})


def needs_pre_quant_scale(linear: str, scheme: Scheme) -> bool:
    """Return whether TensorRT-LLM requires AWQ's `pre_quant_scale` on this linear layer.

    It does on every unfused int4 layer, and on all W4A8 experts.
    """
    is_w4a8_expert = scheme.inputs is not None and experts_name(linear) is not None
    return scheme.weights.is_integer and (is_w4a8_expert or fused_name(linear) is None)


# The probe's share of free GPU memory for the KV cache. The default leaves no room for logits.
CACHE_SHARE = 0.5


def serve(launch: Launch) -> list[str]:
    """Build the serve command. An FP8 KV cache needs no flag: hf_quant_config.json declares it."""
    options, deployment = launch.options, launch.deployment
    command = ["trtllm-serve", "serve", launch.checkpoint, "--backend", "pytorch"]
    if deployment.tp > 1:
        command += ["--tp_size", str(deployment.tp)]
    if deployment.ep:
        command += ["--ep_size", str(deployment.tp)]
    if deployment.context:
        command += ["--max_seq_len", str(deployment.context)]
    if options.trust_remote_code:
        command += ["--trust_remote_code"]
    command += launch.batch_limit("--max_batch_size")
    return [*command, *deployment.engine_words(CONTRACT.name)]


def probe(launch: Launch, prompts: list[list[int]]) -> list[str]:
    """Build a command that prints prompt log probabilities, which the server can't return."""
    deployment = launch.deployment
    settings = {
        "model": launch.checkpoint,
        "tensor_parallel_size": deployment.tp,
        **({"moe_expert_parallel_size": deployment.tp} if deployment.ep else {}),
        "trust_remote_code": launch.options.trust_remote_code,
        "max_seq_len": max(map(len, prompts)) + 1,
    }
    return _script("trtllm_probe.py", settings=settings, cache_share=CACHE_SHARE, prompts=prompts)


def loader(launch: Launch) -> list[str]:
    return _script(
        "trtllm_loader_probe.py",
        model=launch.checkpoint,
        tp=launch.deployment.tp,
        trust_remote_code=launch.options.trust_remote_code,
    )


def _script(file: str, **job: object) -> list[str]:
    """Pass a script on the command line, so that a container needs no extra mount for it."""
    return ["python3", "-c", Path(__file__).with_name(file).read_text(), json.dumps(job)]


SERVER = Server(
    package="tensorrt_llm",
    serve=serve,
    variables={"TRTLLM_NO_USAGE_STATS": "1", "TLLM_LOG_LEVEL": "WARNING"},
    probe=probe,
    loader=loader,
)
