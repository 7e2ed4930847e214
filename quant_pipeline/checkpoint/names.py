"""Infer a tensor's role from its name: its decoder layer, its expert and its fused group.

Engines decide these things by name, so they must be listed here and can't be found by tracing.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple


class Fusion(NamedTuple):
    """A fused layer that servers build, and the checkpoint's linear layers that it is made of."""

    name: str
    # The other members are fused only in a module that also has the first member.
    members: tuple[str, ...]
    # A glob of the model types to which this fusion applies.
    models: str = "*"
    # Whether a member's name alone identifies the group. Stored search scores are keyed by the
    # names of these groups, so they must not change.
    by_name: bool = False


# One calibration is exported for every engine, so this table covers all of them. A test checks it
# against the groups in engines/vllm_classes.json. A sparse attention indexer's `wk` and
# `weights_proj` are not listed, because they are joined only after loading. A row that starts with
# `v_proj` adds members to the group in the first row.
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

# Tensor parallelism shards the inputs of row-parallel layers and the outputs of column-parallel
# ones. The down projections of latent attention (MLA) are replicated on every rank.
ROW_PARALLEL = ("o_proj", "down_proj", "out_proj", "w2")
COLUMN_PARALLEL = tuple(leaf for leaf, row in _FUSION_OF.items() if row.name != "fused_qkv_a_proj")

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.")
_SHARED_EXPERT = re.compile(r"(.*)\.shared_experts?\.")
_LAYER = re.compile(r"(?:[a-z_]+\.)*?(?:layers|h|blocks)\.(\d+)(?=\.)")
_OUTSIDE_DECODER = re.compile(r"vis(ion|ual)|\bvit\b|audio|^(model\.)?mtp")


def decoder_layer(name: str) -> tuple[str, int] | None:
    """Return the name and index of the decoder layer that holds a module or tensor, or None."""
    match = _LAYER.match(name)
    return (match[0], int(match[1])) if match and not _OUTSIDE_DECODER.search(match[0]) else None


def is_outside_decoder(name: str) -> bool:
    return bool(_OUTSIDE_DECODER.search(name))


def is_router(linear: str) -> bool:
    return linear.endswith((".gate", ".router"))


def fused_name(linear: str) -> str | None:
    """Map `...self_attn.k_proj` to `...self_attn.qkv_proj`, and an unfused layer to None."""
    parent, _, leaf = linear.rpartition(".")
    return f"{parent}.{_FUSION_OF[leaf].name}" if leaf in _FUSION_OF else None


def fused_groups(linears: Iterable[str], model_type: str) -> dict[str, str]:
    """Map each linear layer to the name of its fused group, such as `...mlp.gate_proj+up_proj`.

    An unfused layer maps to its own name. A group that is not `by_name` takes its name from its
    first member. Stored search scores use these names.
    """
    groups = {linear: _named_group(linear) for linear in linears}
    rows = [row for row in FUSIONS if not row.by_name and fnmatchcase(model_type, row.models)]
    members: dict[str, list[str]] = {}
    for row in rows:
        members.setdefault(row.members[0], []).extend(row.members)
    for linear, group in groups.items():
        parent, _, leaf = linear.rpartition(".")
        for member in members.get(leaf, ()):
            if (sibling := f"{parent}.{member}") in groups:
                groups[sibling] = group
    return groups


def _named_group(linear: str) -> str:
    parent, _, leaf = linear.rpartition(".")
    return f"{parent}.{'+'.join(_FUSION_OF[leaf].members)}" if leaf in _FUSION_OF else linear


def experts_name(linear: str) -> str | None:
    """Map `...mlp.experts.3.up_proj` to `...mlp.experts`, and any other kind of layer to None."""
    match = _EXPERT.match(linear)
    return match[1] if match else None


def routed_beside(linear: str) -> str | None:
    """Map `...mlp.shared_experts.up_proj` to `...mlp.experts`, and any other layer to None."""
    match = _SHARED_EXPERT.match(linear)
    return f"{match[1]}.experts" if match else None


def in_first_expert(name: str) -> str:
    """Map `...experts.3.up_proj` to `...experts.0.up_proj`, and any other name to itself.

    A model may have 100,000 experts' matrices. Whatever is the same for all of a layer's experts
    should be worked out once, under this name.
    """
    match = _EXPERT.match(name)
    return f"{match[1]}.0.{name[match.end() :]}" if match else name


def expert_number(linear: str) -> int | None:
    match = _EXPERT.match(linear)
    return int(match[2]) if match else None
