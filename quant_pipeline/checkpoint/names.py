"""What a tensor's name says of its place. Engines go by these names, so they can't be traced."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple


class Fusion(NamedTuple):
    """A matrix that servers build, and the sibling linears of the checkpoint that go into it."""

    name: str
    # The others are fused only beside the first.
    members: tuple[str, ...]
    # A glob of model types.
    models: str = "*"
    # Whether a member's own name is enough to tell. Stored scores hold these groups' names.
    by_name: bool = False


# Calibration serves every engine, so these hold for any. A test keeps them in step with the groups
# in engines/vllm_classes.json. A sparse attention's `wk` and `weights_proj` are no group, as they
# are joined after loading. A row that starts with `v_proj` adds to the first row.
FUSIONS = (
    Fusion("qkv_proj", ("q_proj", "k_proj", "v_proj"), by_name=True),
    Fusion("gate_up_proj", ("gate_proj", "up_proj"), by_name=True),
    Fusion("w13", ("w1", "w3"), by_name=True),
    Fusion("in_proj_qkvz", ("in_proj_qkv", "in_proj_z"), by_name=True),
    Fusion("in_proj_ba", ("in_proj_b", "in_proj_a"), by_name=True),
    Fusion("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa"), by_name=True),
    Fusion("qkv_proj", ("wq", "wk", "wv")),
    Fusion("qkv_proj", ("query", "key", "value")),
    Fusion("qkv_proj", ("query_net", "key_net", "value_net")),
    Fusion("qkv", ("q", "k", "v")),
    Fusion("qkvr", ("wq_du", "wk_dv", "wv_dv", "wr_du")),
    Fusion("fc13", ("fc1", "fc3")),
    Fusion("merged_proj", ("gate_proj", "dense_h_to_4h")),
    Fusion("fused_wqa_wkv", ("wq_a", "wkv")),
    Fusion("fused_wkv_wgate", ("wgate", "wkv")),
    Fusion("key_projection", ("key_value_projection", "key_gate_projection")),
    Fusion("input_mix_weight_down_block_inject", ("input_mix_weight_down", "block_inject_weight")),
    Fusion("kv_proj", ("key_proj", "value_proj"), "qwen4_exp*"),
    Fusion("qkv_proj", ("v_proj", "index_q_proj", "index_k_proj"), "minimax_m3*"),
    Fusion("qkv_proj", ("v_proj", "gate_proj", "o_gate_proj"), "muse_spark*"),
    Fusion("qkv_gate_proj", ("v_proj", "output_gate_proj"), "beam*"),
    Fusion("qkvg_proj", ("v_proj", "g_proj"), "step5*"),
    Fusion("qkv_indexer_proj", ("v_proj", *(f"sparse_indexer_{x}" for x in "qkz")), "step5*"),
    Fusion("qkg_proj", ("q_proj", "g_proj"), "ricursive*"),
    Fusion("qkvb_proj", ("v_proj", "b_proj"), "bailing*"),
    Fusion("in_proj_qkvz", ("v_proj", "g_proj"), "olmo_hybrid*"),
    Fusion("in_proj_qkvgfab", ("v_proj", "b_proj", "f_a_proj"), "alice_ai*"),
    Fusion("in_proj_qkvgfab", ("v_proj", "b_proj", "f_a_proj", "g_proj"), "kimi*"),
    Fusion("fused_qkv_a_g_proj", ("q_a_proj", "g_proj"), "kimi*"),
    Fusion("in_proj_qkvbfg_a", ("v_proj", "b_proj", "f_a_proj", "g_a_proj"), "glm5_next*"),
    # These two are from SGLang 1.0.1, srt/models/exaone.py and qwen.py.
    Fusion("gate_up_proj", ("c_fc_0", "c_fc_1")),
    Fusion("gate_up_proj", ("w1", "w2"), "qwen"),
)
_FUSION_OF = {member: row for row in FUSIONS if row.by_name for member in row.members}

# Tensor parallelism divides the inputs of the first of these, and the outputs of the second.
# Latent attention's down projections are copied to every rank.
ROW_PARALLEL = ("o_proj", "down_proj", "out_proj", "w2")
COLUMN_PARALLEL = tuple(leaf for leaf, row in _FUSION_OF.items() if row.name != "fused_qkv_a_proj")

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.")
_LAYER = re.compile(r"(?:[a-z_]+\.)*?(?:layers|h|blocks)\.(\d+)(?=\.)")
_OUTSIDE_DECODER = re.compile(r"vis(ion|ual)|\bvit\b|audio|^(model\.)?mtp")


def decoder_layer(name: str) -> tuple[str, int] | None:
    """The name and index of the decoder layer that holds a module or tensor."""
    match = _LAYER.match(name)
    return (match[0], int(match[1])) if match and not _OUTSIDE_DECODER.search(match[0]) else None


def is_router(linear: str) -> bool:
    return linear.endswith((".gate", ".router"))


def fused_name(linear: str) -> str | None:
    """`...self_attn.k_proj` -> `...self_attn.qkv_proj`; None for a linear that stands alone."""
    parent, _, leaf = linear.rpartition(".")
    return f"{parent}.{_FUSION_OF[leaf].name}" if leaf in _FUSION_OF else None


def fused_groups(linears: Iterable[str], model_type: str) -> dict[str, str]:
    """The name of each linear's group, as stored scores know it: `...mlp.gate_proj+up_proj`.

    A linear that stands alone has its own name, and a rarer group that of its first member.
    """
    groups = {linear: _named_group(linear) for linear in linears}
    rows = [row for row in FUSIONS if not row.by_name and fnmatchcase(model_type, row.models)]
    for linear, group in groups.items():
        parent, _, leaf = linear.rpartition(".")
        siblings = (f"{parent}.{m}" for row in rows if row.members[0] == leaf for m in row.members)
        groups.update((sibling, group) for sibling in siblings if sibling in groups)
    return groups


def _named_group(linear: str) -> str:
    parent, _, leaf = linear.rpartition(".")
    return f"{parent}.{'+'.join(_FUSION_OF[leaf].members)}" if leaf in _FUSION_OF else linear


def experts_name(linear: str) -> str | None:
    """`...mlp.experts.3.up_proj` -> `...mlp.experts`; None outside the routed experts."""
    match = _EXPERT.match(linear)
    return match[1] if match else None


def expert_number(linear: str) -> int | None:
    match = _EXPERT.match(linear)
    return int(match[2]) if match else None
