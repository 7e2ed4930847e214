"""The few facts about architectures that engines dictate."""

import re

from quant_pipeline.engines.contracts.contract import Config

# The matrices that servers build, and the checkpoint's linears that go into each. Read in
# vLLM 0.35.0, `packed_modules_mapping` of models/llama.py and models/qwen3_5.py.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_FUSED_OF = {member: fused for fused, members in FUSED.items() for member in members}

# Tensor parallelism divides the inputs of these linears, and the outputs of those in FUSED.
ROW_PARALLEL = ("o_proj", "down_proj", "out_proj", "w2")

_EXPERT = re.compile(r"(.*\.experts)\.\d+\.")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def text_config(config: Config) -> Config:
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def is_qwen3_5(config: Config) -> bool:
    return str(config.get("model_type", "")).startswith("qwen3_5")


def expert_count(config: Config) -> int:
    counts = (text_config(config).get(key) for key in _EXPERT_COUNTS)
    return next((count for count in counts if count and isinstance(count, int)), 0)


def has_experts(config: Config) -> bool:
    return expert_count(config) > 0


def is_dense_qwen3_5(config: Config) -> bool:
    return is_qwen3_5(config) and not has_experts(config)


def is_tied(config: Config) -> bool:
    return any(part.get("tie_word_embeddings") for part in (config, text_config(config)))


def is_router(linear: str) -> bool:
    return linear.endswith((".gate", ".router"))


def fused_name(linear: str) -> str | None:
    """`...self_attn.k_proj` -> `...self_attn.qkv_proj`; None for a linear that stands alone."""
    parent, _, leaf = linear.rpartition(".")
    return f"{parent}.{_FUSED_OF[leaf]}" if leaf in _FUSED_OF else None


def experts_name(linear: str) -> str | None:
    """`...mlp.experts.3.up_proj` -> `...mlp.experts`; None outside the routed experts."""
    match = _EXPERT.match(linear)
    return match[1] if match else None
