"""What a tensor's name says of its place. Engines go by these names, so they can't be traced."""

import re

# The matrices that servers build, and the checkpoint's linears that go into each. Read in vLLM
# 0.35.0, `packed_modules_mapping` of models/llama.py, qwen3_5.py and deepseek_v2.py.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}
_FUSED_OF = {member: fused for fused, members in FUSED.items() for member in members}

# Tensor parallelism divides the inputs of the first of these, and the outputs of the second.
# Latent attention's down projections are copied to every rank.
ROW_PARALLEL = ("o_proj", "down_proj", "out_proj", "w2")
COLUMN_PARALLEL = tuple(leaf for leaf, fused in _FUSED_OF.items() if fused != "fused_qkv_a_proj")

_EXPERT = re.compile(r"(.*\.experts)\.\d+\.")


def is_router(linear: str) -> bool:
    return linear.endswith((".gate", ".router"))


def fused_name(linear: str) -> str | None:
    """`...self_attn.k_proj` -> `...self_attn.qkv_proj`; None for a linear that stands alone."""
    parent, _, leaf = linear.rpartition(".")
    return f"{parent}.{_FUSED_OF[leaf]}" if leaf in _FUSED_OF else None


def fused_members(linear: str) -> str:
    """`...mlp.up_proj` -> `...mlp.gate_proj+up_proj`. Stored scores know a group by this name."""
    parent, _, leaf = linear.rpartition(".")
    return f"{parent}.{'+'.join(FUSED[_FUSED_OF[leaf]])}" if leaf in _FUSED_OF else linear


def experts_name(linear: str) -> str | None:
    """`...mlp.experts.3.up_proj` -> `...mlp.experts`; None outside the routed experts."""
    match = _EXPERT.match(linear)
    return match[1] if match else None
