"""Shrink a model's config to a few narrow layers that still include every kind of layer.

The kinds are found by inspecting the model. Config keys are interpreted by name and type, for any
model family: `twin_sizes.py` handles sizes, and this module handles keys that refer to layers.
"""

import copy
import re
from bisect import bisect_left
from typing import Any

import torch
from transformers import PreTrainedConfig

from quant_pipeline.models.skeleton import decoder_layers, layer_kind, model_class, text_model
from quant_pipeline.models.twin_sizes import HEADS, WIDTH, twin_size

SPECIAL_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MAX_KINDS = 4
MAX_LAYERS = 12

DEPTH = r"(conf_)?num_(hidden_)?layers|n_layers?|depth|encoder_layers"
FIRST_LAYERS = r"first_k_.*|num_(dense|hash)_layers|max_window_layers|.*layer_start_index"
LAST_LAYERS = r".*shared_layers"
# These keys make every Nth layer a different kind, which engines may derive from the layer index.
PERIOD = r".*(layer|sparse)_(step|interval|freq)"


def shrink_config(config: PreTrainedConfig, width: int = WIDTH) -> PreTrainedConfig:
    """Return a small config of the same class and features, with a hidden size of `width`."""
    config = copy.deepcopy(config)
    text, model = config.get_text_config(), _on_meta(config)
    kinds = _layer_kinds(model)
    # If the config omits `mrope_section`, its default fits only the full-size heads.
    sections = (getattr(part, "mrope_section", None) for part in text_model(model).modules())
    if isinstance(section := next(filter(None, sections), None), list):
        text.rope_parameters.setdefault("mrope_section", section)
    layers = _first_layer_of_each_kind(text.to_dict(), kinds)
    spare = (index for index in range(len(kinds)) if index not in layers)
    # Some kinds follow from a layer's index alone, such as experts in every third layer.
    while True:
        small = type(config).from_dict(_shrink(config, text, sorted(layers), len(kinds), width))
        if len(layers) >= 2 and {*_layer_kinds(_on_meta(small))} >= {*kinds}:
            return small
        if len(layers) >= MAX_LAYERS or (index := next(spare, None)) is None:
            return small
        layers.add(index)


def _on_meta(config: PreTrainedConfig) -> Any:
    with torch.device("meta"):
        return model_class(config)(copy.deepcopy(config))


def _layer_kinds(model: Any) -> list[frozenset[str]]:
    return [layer_kind(layer) for layer in decoder_layers(model)[1]]


def _first_layer_of_each_kind(values: dict[str, Any], kinds: list[frozenset[str]]) -> set[int]:
    lists = (value for key, value in values.items() if _is_by_layer(key, value, len(kinds)))
    # A list with many distinct values holds per-layer indices or sizes, and not layer kinds.
    columns = [column for column in lists if len(set(map(repr, column))) <= MAX_KINDS]
    rows = [(kind, [column[i] for column in columns]) for i, kind in enumerate(kinds)]
    firsts = {rows.index(row) for row in rows}
    is_periodic = any(re.fullmatch(PERIOD, key) and values[key] not in (1, None) for key in values)
    return {*range(max(firsts) + 1)} if is_periodic and max(firsts) < MAX_LAYERS else firsts


def _is_by_layer(key: str, value: Any, depth: int) -> bool:
    is_other = key == "architectures" or key.endswith("_token_id") or _lists_layers(key, value)
    return isinstance(value, list) and len(value) == depth and not is_other


def _lists_layers(key: str, value: Any) -> bool:
    """Whether the value lists layer indices. `no_rope_layers` instead has a flag per layer."""
    is_named = re.search(r"(?<!no_rope)_(layers|layer_ids|idxs)$", key)
    return bool(is_named) and isinstance(value, list) and all(type(i) is int for i in value)


def _shrink(
    config: PreTrainedConfig, text: PreTrainedConfig, layers: list[int], depth: int, width: int
) -> dict[str, Any]:
    real = copy.deepcopy(config.to_dict())
    if config is text:
        values = {key: _for_layers(key, value, layers, depth) for key, value in real.items()}
        _fit_rotary_tables(values.get("rope_parameters") or {}, real, width // HEADS)
    else:
        part_depth = next((real[key] for key in real if re.fullmatch(DEPTH, key) and real[key]), 1)
        values = {key: _for_layers(key, value, [0], part_depth) for key, value in real.items()}
    values = _narrowed(values, real, width)
    if overrides := values.get("per_layer_config"):
        values["per_layer_config"] = {
            index: _override(override, real, width) for index, override in overrides.items()
        }
    values |= {key: token for key, token in SPECIAL_TOKEN_IDS.items() if key in values}
    for key, part in vars(config).items():
        if isinstance(part, PreTrainedConfig):
            values[key] = _shrink(part, text, layers, depth, width)
    return values


def _for_layers(key: str, value: Any, layers: list[int], depth: int) -> Any:
    """Return a config key's value after keeping only `layers` out of `depth` layers."""
    # These are the vision encoder layers that the decoder reads.
    if re.search(r"feature_layers?$", key) and value:
        return [-1] * len(value) if isinstance(value, list) else -1
    if _is_by_layer(key, value, depth):
        return [value[index] for index in layers]
    if _lists_layers(key, value):
        return [new for new, old in enumerate(layers) if old in value]
    if isinstance(value, dict) and value and all(str(index).isdigit() for index in value):
        by_index = {int(index): entry for index, entry in value.items()}
        is_layers = "layer" in key
        kept = {new: by_index[old] for new, old in enumerate(layers) if old in by_index}
        return kept if is_layers else value
    if type(value) is not int or value <= 0:
        return value
    if re.fullmatch(DEPTH, key):
        return max(1, len(layers) * value // depth)
    if re.fullmatch(FIRST_LAYERS, key):
        return bisect_left(layers, value)
    if re.fullmatch(LAST_LAYERS, key):
        return len(layers) - bisect_left(layers, depth - value)
    return bisect_left(layers, value + 1) - 1 if key.endswith("layer_end_index") else value


def _narrowed(values: dict[str, Any], real: dict[str, Any], width: int) -> dict[str, Any]:
    def narrowed(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [narrowed(key, entry) for entry in value]
        return twin_size(key, real, value, width) if type(value) is int and value > 0 else value

    return {key: narrowed(key, value) for key, value in values.items()}


def _override(override: dict[str, Any], real: dict[str, Any], width: int) -> dict[str, Any]:
    """Shrink one layer's config override, keeping its heads wider if they were wider."""
    small = _narrowed(override, real | override, width)
    is_wider = override.get("head_dim", 0) > (real.get("head_dim") or float("inf"))
    return small | {"head_dim": 2 * width // HEADS} if is_wider else small


def _fit_rotary_tables(rope: dict[str, Any], text: dict[str, Any], head_dim: int) -> None:
    """Resize the RoPE lists that have an entry per frequency, or that partition the frequencies."""
    share = rope.get("partial_rotary_factor") or text.get("partial_rotary_factor") or 1
    frequencies = int(head_dim * share) // 2
    for key in ("short_factor", "long_factor"):
        if key in rope:
            rope[key] = rope[key][:frequencies]
    if "mrope_section" in rope:
        sections = rope["mrope_section"]
        small = [frequencies // len(sections)] * len(sections)
        # The height and width sections must stay equal, so the remainder goes to the other one.
        small[sections.index(min(sections, key=sections.count))] += frequencies - sum(small)
        rope["mrope_section"] = small
