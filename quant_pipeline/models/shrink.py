"""Shrink a model's config to a few narrow layers that still include every kind of layer."""

import copy
import re
from typing import Any

import torch
from transformers import PreTrainedConfig

from quant_pipeline.models.skeleton import model_class

WIDTH = 128  # The least that every format's block, and int4's largest group, divides.
HEADS = 4
VOCABULARY = 320
SPECIAL_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MOST_KINDS = 4
MOST_LAYERS = 12

# Config keys by what they measure. A key that a config lacks, or leaves unset, stays that way.
AS_WIDE_AS_THE_MODEL = (
    "hidden_size out_hidden_size word_embed_proj_dim moe_intermediate_size q_lora_rank "
    "kv_lora_rank shared_expert_intermediate_size shared_intermediate_size"
)
TWICE_AS_WIDE = "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size n_inner"
AS_WIDE_AS_A_HEAD = (
    "head_dim query_pre_attn_scalar linear_key_head_dim linear_value_head_dim "
    "qk_nope_head_dim qk_rope_head_dim v_head_dim mamba_d_head mamba_head_dim"
)
CEILINGS = {
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "experts_per_token": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "sliding_window": 16,  # Shorter than any test sequence, so that a wrong mask shows.
    "attention_chunk_size": 16,
    "rotary_dim": 16,
    **dict.fromkeys(("mamba_d_state", "ssm_state_size", "mamba_chunk_size", "chunk_size"), 16),
    **dict.fromkeys(("mamba_n_groups", "n_groups"), 2),
    "num_position_embeddings": 16,
    "vocab_size_per_layer_input": VOCABULARY,
}


def shrink_config(config: PreTrainedConfig, width: int = WIDTH) -> PreTrainedConfig:
    """A config of the same class and features, and of this width."""
    text = config.get_text_config()
    layers = _first_layer_of_each_kind(text)
    spare = (index for index in range(text.num_hidden_layers) if index not in layers)
    wanted = _parameter_kinds(config)
    # Some kinds follow from a layer's index alone, such as experts in every third layer.
    while True:
        small = type(config).from_dict(_shrink(config, text, sorted(layers), width))
        if len(layers) >= 2 and _parameter_kinds(small) >= wanted:
            return small
        if len(layers) >= MOST_LAYERS or (index := next(spare, None)) is None:
            return small
        layers.add(index)


def _first_layer_of_each_kind(text: PreTrainedConfig) -> set[int]:
    lists = _per_layer_lists(text.to_dict(), text.num_hidden_layers).values()
    # A list with a value of its own for each layer holds indices or sizes, not kinds.
    columns = [column for column in lists if len(set(map(repr, column))) <= MOST_KINDS]
    kinds = [repr([column[i] for column in columns]) for i in range(text.num_hidden_layers)]
    return {kinds.index(kind) for kind in kinds}


def _per_layer_lists(values: dict[str, Any], layer_count: int) -> dict[str, list[Any]]:
    return {
        key: value
        for key, value in values.items()
        if isinstance(value, list)
        and len(value) == layer_count
        and key != "architectures"
        and not key.endswith("_token_id")
    }


def _parameter_kinds(config: PreTrainedConfig) -> set[str]:
    with torch.device("meta"):
        model = model_class(config)(copy.deepcopy(config))
    return {re.sub(r"\.\d+\.", ".N.", name) for name, _ in model.named_parameters()}


def _shrink(
    config: PreTrainedConfig, text: PreTrainedConfig, layers: list[int], width: int
) -> dict[str, Any]:
    values = copy.deepcopy(config.to_dict())
    sizes = _sizes(config, width)
    if config is text:
        sizes["num_hidden_layers"] = len(layers)
        for key, column in _per_layer_lists(values, text.num_hidden_layers).items():
            values[key] = [column[index] for index in layers]
        _fit_rotary_tables(values.get("rope_parameters") or {}, text, width // HEADS)
    else:
        sizes["num_hidden_layers"] = 1
    for name, size in sizes.items():
        key = config.attribute_map.get(name, name)
        if isinstance(values.get(key), int) and values[key] > 0:
            values[key] = size
    values |= {key: token for key, token in SPECIAL_TOKEN_IDS.items() if key in values}
    for key, part in vars(config).items():
        if isinstance(part, PreTrainedConfig):
            values[key] = _shrink(part, text, layers, width)
    return values


def _sizes(config: PreTrainedConfig, width: int) -> dict[str, int]:
    def value(key: str) -> int:
        found = getattr(config, key, None)
        return found if isinstance(found, int) else 0

    def key_heads(keys: str, queries: str) -> int:
        return HEADS if value(keys) == value(queries) else min(value(keys), HEADS // 2)

    return {
        **dict.fromkeys(AS_WIDE_AS_THE_MODEL.split(), width),
        **dict.fromkeys(TWICE_AS_WIDE.split(), 2 * width),
        **dict.fromkeys(AS_WIDE_AS_A_HEAD.split(), width // HEADS),
        **{key: min(value(key), ceiling) for key, ceiling in CEILINGS.items()},
        "vocab_size": VOCABULARY,
        "num_attention_heads": HEADS,
        "num_key_value_heads": key_heads("num_key_value_heads", "num_attention_heads"),
        "linear_num_value_heads": HEADS,
        **dict.fromkeys(("mamba_n_heads", "mamba_num_heads"), HEADS * (value("mamba_expand") or 2)),
        "mamba_d_ssm": width * value("mamba_expand"),
        "linear_num_key_heads": key_heads("linear_num_key_heads", "linear_num_value_heads"),
    }


def _fit_rotary_tables(rope: dict[str, Any], text: PreTrainedConfig, head_dim: int) -> None:
    """These lists have an entry for each rotary frequency, or share the frequencies out."""
    share = rope.get("partial_rotary_factor") or getattr(text, "partial_rotary_factor", None) or 1
    frequencies = int(head_dim * share) // 2
    for key in ("short_factor", "long_factor"):
        if key in rope:
            rope[key] = rope[key][:frequencies]
    if "mrope_section" in rope:
        rest = [frequencies // len(rope["mrope_section"])] * (len(rope["mrope_section"]) - 1)
        rope["mrope_section"] = [frequencies - sum(rest), *rest]
