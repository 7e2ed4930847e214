"""vLLM's contract and server command, as of version 0.35.0."""

import json
import re

from quant_pipeline.checkpoint.config import Config, has_experts, text_config
from quant_pipeline.checkpoint.integer_config import AWQ, GPTQ
from quant_pipeline.engines import matching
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
    heads_other_than,
    integer_limit,
    marlin_limits,
    no_group_act_order,
    no_zero_points_in_w4a8,
    only_dynamic_blocks,
    only_methods,
)
from quant_pipeline.engines.mix import weights_of
from quant_pipeline.engines.model_classes import NOT_REGISTERED, RUNS_TRANSFORMERS, vllm_class
from quant_pipeline.engines.server import Get, Launch, Post, Server, Speculation
from quant_pipeline.formats.scheme import (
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
    NVFP4_AWQ,
    WEIGHTS,
    Scheme,
)

MO = "vLLM 0.35.0, model_executor/layers/quantization/modelopt.py"
CT = "vLLM 0.35.0, model_executor/layers/quantization/compressed_tensors/"
PLAIN = "vLLM 0.35.0, model_executor/layers/quantization/fp8.py"
AUTO_GPTQ = "vLLM 0.35.0, model_executor/layers/quantization/auto_gptq.py"
AUTO_AWQ = "vLLM 0.35.0, model_executor/layers/quantization/auto_awq.py"
INC = "vLLM 0.35.0, model_executor/layers/quantization/inc/inc.py"
GPT_OSS = "vLLM 0.35.0, model_executor/layers/quantization/mxfp4.py and models/gpt_oss.py"
HEAD = "vLLM 0.35.0, model_executor/layers/vocab_parallel_embedding.py"
METHODS = "vLLM 0.35.0, model_executor/layers/quantization/__init__.py and inc/"
INDEXER = "vLLM 0.35.0, model_executor/layers/sparse_attn_indexer.py"

_METHODS = """
    compressed-tensors modelopt fp8 fbgemm_fp8 deepseek_v4_fp8 w4afp8 mxfp4 gpt_oss_mxfp4 mxfp8
    awq auto_awq awq_marlin gptq auto_gptq gptq_marlin moe_wna16 auto-round inc quark torchao
    humming experts_int8 inkling2
"""
_ALGORITHMS = "FP8 FP8_PER_CHANNEL_PER_TOKEN FP8_PB_WO NVFP4 W4A16_NVFP4 MXFP8 INT8_PB_WO"
_NEEDS_NVFP4_INPUTS = Rejects(
    "supports nvfp4 weights only with nvfp4 or unquantized activations", CT
)
_UNLISTED = Rejects("does not implement this quant_algo of ModelOpt's layout", MO)
_UNLISTED_WEIGHTS = (INT4_AWQ, MXFP4, NVFP4_AWQ)
_MODELOPT_WEIGHTS = {
    FP8: Serves(MO, lowest_gpu=8.0, activations_from=8.9),
    FP8_ROWS: Serves(MO, lowest_gpu=8.0, activations_from=8.9),
    FP8_BLOCKS: Serves(MO, lowest_gpu=8.0, partial_blocks=True),
    NVFP4: Serves(MO, lowest_gpu=7.5, activations_from=10.0),
    MXFP8: Serves(MO, lowest_gpu=8.0, activations_from=10.0),
}

CONTRACT = Contract(
    name="vllm",
    version="0.35.0",
    studied=one_of(*ORDINARY, "mistral"),
    model_class=vllm_class,
    schemes={
        COMPRESSED_TENSORS: {
            FP8: Serves(CT, lowest_gpu=7.5, activations_from=8.9),
            FP8_ROWS: Serves(CT, lowest_gpu=7.5, activations_from=8.9),
            FP8_BLOCKS: Serves(CT, lowest_gpu=7.5, activations_from=8.9, partial_blocks=True),
            NVFP4: Serves(CT, lowest_gpu=7.5, activations_from=10.0),
            Scheme("", NVFP4, FP8): _NEEDS_NVFP4_INPUTS,
            Scheme("", NVFP4, FP8_TOKENS): _NEEDS_NVFP4_INPUTS,
            INT4_AWQ: Serves(CT, lowest_gpu=7.5),
            Scheme("", INT4_AWQ, FP8_TOKENS): Serves(
                f"{CT}schemes/, and kernels/linear/mixed_precision/cutlass.py",
                lowest_gpu=9.0,
                highest_gpu=9.0,
                multiple=128,
                expert_multiple=256,
                group=128,
                needs_bfloat16=True,
            ),
            INT4_BYTES: Rejects("loads only packed int4 weights, stored as weight_packed", CT),
            INT8_PACKED: Serves(CT, lowest_gpu=7.5),
            # It chooses CUTLASS on every GPU, whose int8 kernel raises on Blackwell (vllm#54311).
            INT8_BYTES: Serves(
                f"{CT}schemes/, and kernels/linear/scaled_mm/cutlass.py",
                lowest_gpu=7.5,
                highest_gpu=9.0,
            ),
            MXFP4: Serves(CT, lowest_gpu=8.0, activations_from=10.0),
            MXFP8: Serves(CT, lowest_gpu=7.5, activations_from=10.0),
        },
        MODELOPT: _MODELOPT_WEIGHTS | dict.fromkeys(_UNLISTED_WEIGHTS, _UNLISTED),
    },
    fallback_layouts=(PLAIN_MXFP4,),
    foreign_schemes={
        PLAIN_MXFP4: {MXFP4: Serves(GPT_OSS, lowest_gpu=8.0, needs_bfloat16=True)},
        GPTQ: dict.fromkeys((INT4_AWQ, INT8_PACKED), Serves(AUTO_GPTQ, lowest_gpu=6.0)),
        AWQ: {
            INT4_AWQ: Serves(AUTO_AWQ, lowest_gpu=7.5),
            INT8_PACKED: Rejects("reads AWQ's layout only with 4 bits", AUTO_AWQ),
        },
        PLAIN_FP8: dict.fromkeys(
            (FP8, FP8_BLOCKS),
            Serves(PLAIN, lowest_gpu=7.5, activations_from=8.9, partial_blocks=True),
        ),
    },
    config_limits=(
        only_methods(_METHODS, METHODS),
        ConfigLimit(
            lambda config: (
                config["quant_method"] == MODELOPT
                and str(config.get("quant_algo")).upper()
                not in (*_ALGORITHMS.split(), "MIXED_PRECISION", "NONE")
            ),
            _UNLISTED.reason,
            MO,
        ),
        only_dynamic_blocks(PLAIN),
        no_group_act_order(f"{CT}, through compressed-tensors' quantization/quant_args.py"),
        *marlin_limits(AUTO_GPTQ, AUTO_AWQ, INC),
        integer_limit(
            GPTQ,
            lambda weights: weights.act_order,
            "no longer supports act order with reordered groups (desc_act)",
            "vLLM 0.35.0, model_executor/layers/quantization/utils/gptq_utils.py",
        ),
        ConfigLimit(
            lambda config: (
                config["quant_method"] == PLAIN_FP8 and "activation_scheme" not in config
            ),
            "requires the key activation_scheme",
            PLAIN,
        ),
        ConfigLimit(
            lambda config: (
                config["quant_method"] == COMPRESSED_TENSORS
                and isinstance(sparsity := config.get("sparsity_config"), dict)
                and bool(sparsity.get("targets"))
            ),
            "refuses a sparsity_config",
            CT,
        ),
        ConfigLimit(
            lambda config: (
                config["quant_method"] == COMPRESSED_TENSORS
                and isinstance(cache := config.get("kv_cache_scheme"), dict)
                and (cache.get("type"), cache.get("num_bits")) != ("float", 8)
            ),
            "reads this layout's KV cache only in FP8",
            CT,
        ),
    ),
    mixes={
        **dict.fromkeys((COMPRESSED_TENSORS, GPTQ), lambda weights: True),
        # In a mix, vLLM accepts an unknown algorithm and silently builds its layer unquantized.
        MODELOPT: lambda weights: weights <= _MODELOPT_WEIGHTS.keys(),
    },
    mixes_source=f"{MO} and compressed_tensors/",
    excludes={
        COMPRESSED_TENSORS: matching.exact_or_regex,
        MODELOPT: matching.substring_or_glob,
        PLAIN_FP8: matching.exact,
        PLAIN_MXFP4: matching.exact,
        **dict.fromkeys((GPTQ, AWQ), matching.substring),
    },
    excludes_source=f"{MO}, compressed_tensors/utils.py and utils/quant_utils.py",
    rotation=Serves(f"{CT}transform/"),
    kv_cache=Serves("vLLM 0.35.0, model_executor/layers/quantization/kv_cache.py"),
    never_quantizes={COMPRESSED_TENSORS: ("head",)},
    # See `ModelConfig.maybe_untie_word_embeddings`.
    unties_a_stored_head=True,
    mix_limits=(
        no_zero_points_in_w4a8(f"{CT}compressed_tensors.py"),
        MixLimit(
            lambda mix: (
                FP8_ROWS in (experts := weights_of(mix.experts))
                or (FP8_BLOCKS in experts and len(mix.schemes) == 1)
            ),
            "treats this layout's FP8 experts as if they had per-tensor scales",
            MO,
            layouts=(MODELOPT,),
        ),
        MixLimit(
            lambda mix: any(scheme and scheme.inputs == NVFP4 for scheme in mix.experts),
            "has no parameter for the input_global_scale of this model's experts",
            "vLLM 0.35.0, model_executor/models/granitemoehybrid.py",
            model=one_of("granitemoehybrid"),
            layouts=(COMPRESSED_TENSORS,),
        ),
        MixLimit(
            lambda mix: FP8_BLOCKS in weights_of([mix.head]),
            "expects a row of lm_head's scales for each token, and so can't load them in blocks",
            HEAD,
        ),
        MixLimit(
            heads_other_than(),
            "builds this model's lm_head unquantized, whatever the config says",
            "vLLM 0.35.0, model_executor/models/",
            model=lambda config: vllm_class(config).plain_head,
        ),
    ),
    rotates_with_bias=(NVFP4,),
    # vLLM expects a separate rotation for each of this layer's three parts (transform/linear.py).
    cannot_rotate=("in_proj_qkv",),
    failing_dtypes={(MODELOPT, MXFP8): ("float16",)},
    # The sparse attention indexer is listed here because it is shared by classes that the generated
    # table doesn't cover, and because it dequantizes some formats while loading.
    exclusions=(
        built_unquantized("*.indexer.weights_proj", INDEXER),
        Exclusion(
            any_model,
            WEIGHTS,
            "*.indexer.wk",
            "runs the sparse attention indexer's wk in bfloat16, and can dequantize it only from "
            "FP8",
            INDEXER,
            loads=(FP8, FP8_ROWS, FP8_BLOCKS, MXFP8),
        ),
    ),
)


# The values that --max-lora-rank takes (vLLM 0.35.0, config/lora.py).
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def serve(launch: Launch) -> list[str]:
    options, deployment = launch.options, launch.deployment
    # By default vLLM refuses to start if the model's full context length doesn't fit in memory.
    context = str(deployment.context or "auto")
    command = ["vllm", "serve", launch.checkpoint, "--max-model-len", context]
    if deployment.tp > 1:
        command += ["--tensor-parallel-size", str(deployment.tp)]
    if deployment.ep:
        command += ["--enable-expert-parallel"]
    if launch.adapters:
        rank = min(size for size in LORA_RANKS if all(x.rank <= size for x in launch.adapters))
        command += ["--enable-lora", "--lora-modules", *map(str, launch.adapters)]
        command += ["--max-lora-rank", str(rank)]
    if options.kv_cache:
        command += ["--kv-cache-dtype", "fp8"]
    if options.trust_remote_code:
        command += ["--trust-remote-code"]
    # vLLM chooses this mode by itself only beside consolidated.safetensors, which exports omit
    # (vLLM 0.35.0, tokenizers/registry.py).
    if launch.tekken:
        command += ["--tokenizer-mode", "mistral"]
    if launch.text_only:
        command += ["--language-model-only"]
    # Without weight tracking, vLLM silently loads a quantized model that lacks a weight.
    tracking = json.dumps({"enable_weights_track": _can_track(launch.config)})
    return [
        *command,
        *launch.batch_limit("--max-num-seqs"),
        "--model-loader-extra-config",
        tracking,
        *deployment.engine_words(CONTRACT.name),
    ]


def _can_track(config: Config) -> bool:
    """Return whether vLLM's check for missing weights is reliable for this model.

    It raises false alarms in three cases. Weight-only NVFP4, in experts or in ModelOpt's layout,
    registers input scales that are neither stored nor used. vLLM's transformers backend loads
    shared experts under one name and looks for them under another. Granite's hybrid class loads
    quantized experts without recording that it did.
    """
    if has_experts(config) and one_of("granitemoehybrid")(config):
        return False
    is_modelopt = (config.get("quantization_config") or {}).get("quant_method") == MODELOPT
    if _has_weight_only_nvfp4(config) and (is_modelopt or has_experts(config)):
        return False
    has_shared_experts = any(size for key, size in text_config(config).items() if "shared" in key)
    uses_transformers = vllm_class(config).unread in (RUNS_TRANSFORMERS, NOT_REGISTERED)
    return not (has_experts(config) and has_shared_experts and uses_transformers)


def _has_weight_only_nvfp4(config: Config) -> bool:
    declared = config.get("quantization_config") or {}
    groups = (declared.get("config_groups") or {}).values()
    return any(
        (group.get("weights") or {}).get("group_size") == NVFP4.block[1]
        and not group.get("input_activations")
        for group in groups
        if isinstance(group, dict)
    )


def score_prompt(post: Post, model: str, tokens: list[int]) -> list[float]:
    body = {"model": model, "prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
    positions = post("/v1/completions", body)["choices"][0]["prompt_logprobs"]
    pairs = zip(tokens[1:], positions[1:], strict=True)
    return [candidates[str(token)]["logprob"] for token, candidates in pairs]


def count_drafts(
    post: Post, get: Get, model: str, prompts: list[list[int]], length: int
) -> tuple[int, int]:
    """The counters are those of v1/spec_decode/metrics.py, and cover the server's whole life."""
    body = {"prompt": prompts, "max_tokens": length, "temperature": 0, "ignore_eos": True}
    post("/v1/completions", body | {"model": model})
    metrics = get("/metrics")

    def total(name: str) -> int:
        values = re.findall(rf"(?m)^vllm:spec_decode_num_{name}_total\b.* (\S+)$", metrics)
        return round(sum(map(float, values)))

    return total("drafts"), total("accepted_tokens")


SERVER = Server(
    package="vllm",
    serve=serve,
    variables={"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"},
    applies_rotations=True,
    rounds_by_reciprocal=True,
    serves_twins=True,
    score_prompt=score_prompt,
    # The method may be in --speculative-config's JSON, in a dotted flag, or in --spec-method.
    speculation=Speculation(r"method\W+\w*mtp\b", count_drafts),
    choose_adapter="model",
)
