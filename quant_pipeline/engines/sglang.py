"""SGLang's contract and server command, as of version 1.0.1."""

import re

from quant_pipeline.checkpoint.config import Config, declared_dtype, has_experts
from quant_pipeline.checkpoint.integer_config import AWQ, GPTQ
from quant_pipeline.engines import matching, sglang_models
from quant_pipeline.engines.architectures import ORDINARY, any_model, one_of
from quant_pipeline.engines.contract import (
    COMPRESSED_TENSORS,
    MODELOPT,
    PLAIN_FP8,
    PLAIN_MXFP4,
    ConfigLimit,
    Contract,
    Exclusion,
    MixLimit,
    Rejects,
    Serves,
    built_unquantized,
    experts_in,
    heads_other_than,
    marlin_limits,
    no_zero_points_in_w4a8,
    only_dynamic_blocks,
    only_methods,
)
from quant_pipeline.engines.gpus import parse_gpu
from quant_pipeline.engines.server import Get, Launch, Post, Server, Speculation
from quant_pipeline.engines.sglang_models import LAYERS, MODELS
from quant_pipeline.formats.scheme import (
    DYNAMIC_MXFP8,
    FP8,
    FP8_BLOCKS,
    FP8_ROWS,
    FP8_TOKENS,
    INT4_AWQ,
    INT4_BYTES,
    INT8_BYTES,
    INT8_PACKED,
    MXFP4,
    MXFP8,
    NVFP4,
    W4A8_MXFP4,
    WEIGHTS,
    Scheme,
)

CONFIG = "SGLang 1.0.1, srt/configs/model_config.py"
GPTQ_MARLIN = f"{LAYERS}gptq/gptq.py and marlin_utils.py"
AWQ_CONFIG = f"{LAYERS}awq/awq.py"
INDEXER = "SGLang 1.0.1, srt/layers/attention/dsa/dsa_indexer.py"

_METHODS = """
    compressed-tensors modelopt fp8 mxfp8 w8a8_fp8 w4afp8 mxfp4 mxfp_w4a8 petit_nvfp4 awq awq_marlin
    gptq gptq_marlin moe_wna16 auto-round auto-round-int8 w8a8_int8 blockwise_int8 bitsandbytes gguf
    quark quark_mxfp4 quark_int4fp8_moe modelslim humming inkling2 minimax_m3_nvfp4
"""
# Only these models' loaders rename `weight_packed` to `weight`, the parameter that the kernel for
# mxfp4 experts registers.
_LOADS_MXFP4_EXPERTS = one_of(
    *("qwen3_5_moe", "kimi_k3", "minimax_m3_sparse", "granitemoe", "glm_moe_dsa"),
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4"),
)
_PLAIN_ROUTERS = one_of(
    "qwen2_moe", "qwen3_5_moe", "mixtral", "minimax_m2", "deepseek_v3", "deepseek_v32"
)
# These models' loaders never map k_scale and v_scale to the attention module's parameters.
_SKIPS_CACHE_SCALES = one_of("qwen2", "qwen2_moe", "qwen3_moe", "mixtral", "glm4_moe")
_W4A8 = Scheme("", INT4_AWQ, FP8_TOKENS)
_NEVER = float("inf")
_NO_METHOD = Rejects("does not implement this quant_algo of ModelOpt's layout", CONFIG)


def _is_awq_without_marlin(config: Config) -> bool:
    declared = config.get("quantization_config") or {}
    return declared.get("quant_method") == AWQ and declared.get("zero_point") is False


def _hides_integer_experts(config: Config) -> bool:
    groups = config.get("config_groups")
    return (
        config["quant_method"] == COMPRESSED_TENSORS
        and config.get("format") != "pack-quantized"
        and any(
            isinstance(group, dict)
            and group.get("format") == "pack-quantized"
            and re.search("(?<!shared_)experts", str(group.get("targets")))
            for group in (groups.values() if isinstance(groups, dict) else ())
        )
    )


def _hides_block_size(config: Config) -> bool:
    """Whether attention or a fused MLP is in FP8 blocks, in a group that doesn't target Linear."""
    groups = config.get("config_groups")
    targets = [
        str(target)
        for group in (groups.values() if isinstance(groups, dict) else ())
        if isinstance(group, dict) and isinstance(group.get("weights"), dict)
        if group["weights"].get("block_structure") and isinstance(group.get("targets"), list)
        for target in group["targets"]
    ]
    dense = (target for target in targets if not re.search(r"\bexperts", target))
    needs_size = any(re.search("attn|gate_(up_)?proj", target) for target in dense)
    return config["quant_method"] == COMPRESSED_TENSORS and needs_size and "Linear" not in targets


CONTRACT = Contract(
    name="sglang",
    version="1.0.1",
    studied=one_of(*ORDINARY, "mistral"),
    schemes={
        COMPRESSED_TENSORS: {
            FP8: Serves(LAYERS),
            FP8_ROWS: Serves(LAYERS, lowest_gpu=8.0, activations_from=8.9),
            FP8_BLOCKS: Serves(LAYERS, lowest_gpu=8.9, partial_blocks=True),
            NVFP4: Serves(LAYERS, lowest_gpu=10.0),
            Scheme("", NVFP4): Serves(LAYERS, lowest_gpu=8.0, expert_multiple=64),
            INT4_AWQ: Serves(LAYERS, lowest_gpu=8.0),
            _W4A8: Serves(
                "SGLang 1.0.1, srt/layers/moe/cutlass_w4a8_moe.py",
                lowest_gpu=9.0,
                highest_gpu=9.0,
                doubt=(
                    "quantizes the activations of w4a8 experts per tensor, although the config "
                    "says per token"
                ),
                group=128,
            ),
            INT4_BYTES: Rejects("loads only packed int4 weights", LAYERS),
            INT8_PACKED: Serves(LAYERS, lowest_gpu=8.0),
            # sgl-kernel's int8_scaled_mm has no branch for Blackwell.
            INT8_BYTES: Serves(LAYERS, lowest_gpu=8.0, highest_gpu=9.0),
            MXFP4: Serves(LAYERS, lowest_gpu=8.0, activations_from=_NEVER),
            Scheme("", MXFP8, DYNAMIC_MXFP8): Rejects(
                "runs this layout's mxfp8 on no NVIDIA GPU",
                f"{LAYERS}compressed_tensors/schemes/compressed_tensors_w8a8_mxfp8.py",
            ),
        },
        MODELOPT: {
            FP8: Serves(LAYERS, lowest_gpu=8.9),
            NVFP4: Serves(LAYERS, lowest_gpu=8.0, activations_from=10.0),
            INT4_AWQ: _NO_METHOD,
            W4A8_MXFP4: _NO_METHOD,
            MXFP8: Serves(f"{LAYERS}fp8.py", lowest_gpu=10.0),
        },
    },
    fallback_layouts=(PLAIN_MXFP4,),
    foreign_schemes={
        PLAIN_MXFP4: {MXFP4: Serves(f"{LAYERS}mxfp4.py", lowest_gpu=8.0)},
        GPTQ: dict.fromkeys(
            (INT4_AWQ, INT8_PACKED),
            Serves(GPTQ_MARLIN, lowest_gpu=8.0, multiple=64, input_multiple=128),
        ),
        AWQ: {
            INT4_AWQ: Serves(AWQ_CONFIG, lowest_gpu=7.5),
            INT8_PACKED: Serves(AWQ_CONFIG, lowest_gpu=8.0),
        },
        PLAIN_FP8: dict.fromkeys(
            (FP8, FP8_BLOCKS), Serves(f"{LAYERS}fp8.py", lowest_gpu=8.0, partial_blocks=True)
        ),
    },
    config_limits=(
        only_methods(_METHODS, f"{LAYERS}__init__.py"),
        ConfigLimit(
            lambda config: (
                config["quant_method"] == MODELOPT
                and (algorithm := str(config.get("quant_algo")).upper())
                not in ("FP8", "MXFP8", "MIXED_PRECISION", "NONE")
                and "FP4" not in algorithm
            ),
            _NO_METHOD.reason,
            CONFIG,
        ),
        only_dynamic_blocks(f"{LAYERS}fp8.py"),
        ConfigLimit(
            _hides_block_size,
            "takes FP8's block size only from a config group that has Linear among its targets",
            f"{LAYERS}compressed_tensors/compressed_tensors.py",
        ),
        ConfigLimit(
            _hides_integer_experts,
            "loads integer experts only if the config's top-level `format` is pack-quantized",
            f"{LAYERS}compressed_tensors/schemes/compressed_tensors_wNa16_moe.py",
        ),
        *marlin_limits(GPTQ_MARLIN, AWQ_CONFIG, f"{LAYERS}auto_round.py"),
    ),
    block_size_from_linear=True,
    mixes={
        **dict.fromkeys((COMPRESSED_TENSORS, GPTQ), lambda weights: True),
        # A mix without nvfp4 is sent to the unrelated w4afp8 loader.
        MODELOPT: lambda weights: NVFP4 in weights,
    },
    mixes_source=CONFIG,
    excludes={
        COMPRESSED_TENSORS: matching.exact_or_regex,
        MODELOPT: matching.wildcard_on_any_part,
        PLAIN_FP8: matching.run_of_parts,
        PLAIN_MXFP4: matching.exact,
        **dict.fromkeys((GPTQ, AWQ), matching.substring),
    },
    uniform_excludes={(MODELOPT, MXFP8): matching.run_of_parts},
    excludes_source=LAYERS,
    aliases=sglang_models.ALIASES,
    needs_remote_code=sglang_models.NEEDS_REMOTE_CODE,
    mtp_layer=sglang_models.MTP_LAYER,
    fuses_shared_experts=sglang_models.fuses_shared_experts,
    shares_scalar_scales=("q_a_proj", "kv_a_proj_with_mqa"),
    rotation=Rejects("never reads transform_config, so it would skip the rotation", LAYERS),
    kv_cache=Serves(LAYERS),
    never_quantizes={COMPRESSED_TENSORS: ("head",)},
    model_kv_caches=(
        *sglang_models.KV_CACHES,
        (
            _SKIPS_CACHE_SCALES,
            Rejects("ignores this model's KV cache scales, and uses 1 instead", MODELS),
        ),
    ),
    mix_limits=(
        no_zero_points_in_w4a8(f"{LAYERS}compressed_tensors/compressed_tensors.py"),
        MixLimit(
            lambda mix: (
                any(map(_W4A8.is_like, mix.schemes))
                and (bool(mix.dense or mix.head) or len(mix.schemes) > 1)
            ),
            "reads w4a8 only in routed experts, and only if nothing else is quantized",
            f"{LAYERS}compressed_tensors/",
        ),
        MixLimit(
            heads_other_than(FP8, FP8_ROWS, NVFP4),
            "reads a quantized lm_head only in per-tensor or per-channel FP8, or in NVFP4",
            LAYERS,
        ),
        MixLimit(
            heads_other_than(),
            "builds this model's lm_head unquantized, and so drops its scale",
            f"{MODELS}mixtral.py",
            model=one_of("mixtral"),
        ),
        MixLimit(
            experts_in(MXFP4),
            "finds no parameter for this model's mxfp4 experts, and leaves them zero or raises",
            f"{MODELS}, and resolve_expert_param_name in srt/model_loader/weight_utils.py",
            model=lambda config: not _LOADS_MXFP4_EXPERTS(config),
        ),
        MixLimit(
            experts_in(INT8_BYTES),
            "has no kernel for W8A8 int8 experts on an NVIDIA GPU",
            f"{LAYERS}compressed_tensors/compressed_tensors.py",
        ),
        MixLimit(
            lambda mix: any(mix.experts),
            "builds experts unquantized if an AWQ config has no zero points",
            AWQ_CONFIG,
            model=_is_awq_without_marlin,
            layouts=(AWQ,),
        ),
        MixLimit(
            lambda mix: True,
            "runs an AWQ config without zero points only in float16",
            AWQ_CONFIG,
            model=lambda config: (
                _is_awq_without_marlin(config) and declared_dtype(config) == "bfloat16"
            ),
            layouts=(AWQ,),
        ),
        *sglang_models.MIX_LIMITS,
    ),
    exclusions=(
        *sglang_models.EXCLUSIONS,
        built_unquantized("*.indexer.weights_proj", INDEXER),
        Exclusion(
            any_model,
            WEIGHTS,
            "*.indexer.wk",
            "may fuse the sparse attention indexer's wk with its weights_proj in bfloat16",
            INDEXER,
            inferred=True,
            loads=(FP8_BLOCKS,),
        ),
        built_unquantized("*.shared_expert_gate", MODELS, one_of("qwen2_moe", "qwen3_5_moe")),
        built_unquantized("*.gate", MODELS, _PLAIN_ROUTERS),
    ),
)


def _needs_marlin(config: Config) -> bool:
    """Whether SGLang would choose a wrong kernel for ModelOpt's NVFP4 experts, and Marlin is right.

    On Blackwell, it would quantize the activations of W4A16_NVFP4 to FP4 with a scale of 1. It
    takes DeepSeek-V4's packed experts for mxfp4, unless the config has the key of NVIDIA's release.
    """
    settings = config.get("quantization_config") or {}
    layers = settings.get("quantized_layers") or {}
    algorithms = {one.get("quant_algo") for name, one in layers.items() if ".experts" in name}
    if not layers and has_experts(config):
        algorithms = {settings.get("quant_algo")}
    is_mistaken = one_of("deepseek_v4")(config) and "moe_quant_algo" not in settings
    wrong = {"W4A16_NVFP4", *["NVFP4"] * is_mistaken}
    return bool(algorithms & wrong) and algorithms <= {*wrong, "FP8"}


def serve(launch: Launch) -> list[str]:
    options, deployment = launch.options, launch.deployment
    command = ["python3", "-m", "sglang.launch_server", "--model-path", launch.checkpoint]
    if deployment.tp > 1:
        command += ["--tp-size", str(deployment.tp)]
    if deployment.ep:
        command += ["--ep-size", str(deployment.tp)]
    if deployment.context:
        command += ["--context-length", str(deployment.context)]
    if launch.adapters:
        command += ["--lora-paths", *map(str, launch.adapters), "--enable-lora"]
    if options.kv_cache:
        command += ["--kv-cache-dtype", "fp8_e4m3"]
    if options.trust_remote_code:
        command += ["--trust-remote-code"]
    if _needs_marlin(launch.config):
        command += ["--moe-runner-backend", "marlin"]
    command += launch.batch_limit("--max-running-requests")
    return [*command, *deployment.engine_words(CONTRACT.name)]


def loader(launch: Launch) -> list[str]:
    capability = parse_gpu(launch.deployment.gpu or "b200")
    probe = ["python3", "-m", "quant_pipeline.serving.sglang_cpu.probe", str(capability)]
    return [*probe, *serve(launch)[3:]]


def score_prompt(post: Post, model: str, tokens: list[int]) -> list[float]:
    body = {
        "input_ids": tokens,
        "sampling_params": {"max_new_tokens": 1, "temperature": 0},
        "return_logprob": True,
        "logprob_start_len": 0,
    }
    positions = post("/generate", body)["meta_info"]["input_token_logprobs"]
    return [log_probability for log_probability, _token, _text in positions[1:]]


def count_drafts(
    post: Post, get: Get, model: str, prompts: list[list[int]], length: int
) -> tuple[int, int]:
    """The counts are those of srt/speculative/spec_decoding_metrics.py."""
    sampling = {"max_new_tokens": length, "temperature": 0, "ignore_eos": True}
    answers = post("/generate", {"input_ids": prompts, "sampling_params": sampling})
    drafts, accepted = (
        sum(answer["meta_info"].get(key, 0) for answer in answers)
        for key in ("spec_verify_ct", "spec_num_correct_drafts")
    )
    return drafts, accepted


SERVER = Server(
    package="sglang",
    serve=serve,
    rounds_by_reciprocal=True,
    score_prompt=score_prompt,
    # Without a draft model of its own, EAGLE uses the MTP layer too.
    speculation=Speculation(
        r"^(?!.*--speculative-draft-model(-path)?[ =]).*--speculative-algo\w*\W+(NEXTN|EAGLE)\b",
        count_drafts,
    ),
    choose_adapter="lora_path",
    loader=loader,
    loader_gpus=("b200", "h100"),
)
