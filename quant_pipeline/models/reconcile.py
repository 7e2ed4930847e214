"""Check that the weight files hold exactly the model that the config describes.

The reference is the model's class in transformers, as it is for `from_pretrained`. A source and a
checkpoint given to `check` get the same findings.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import Any

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checkpoint.encoded import plain_shapes
from quant_pipeline.checkpoint.files import read_config, shard_findings
from quant_pipeline.checkpoint.names import decoder_layer
from quant_pipeline.checkpoint.optional_parts import OptionalParts
from quant_pipeline.checkpoint.shards import refuse_errors, unnamed_class
from quant_pipeline.models.parameter_views import ParameterView, Placement
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding

# Each tensor's shape after dequantization, or None if that is unknown.
Shapes = Mapping[str, tuple[int, ...] | None]

# Loaders recompute or skip these tensors. Qwen3-Next has an `mtp` module that its config omits.
_SKIPPED = r"rotary_emb\.|inv_freq$|position_ids$|\.[qkv]_(scale|zero_point)$|(^|\.)mtp\."
_MATCH_THEM = "Use the config.json that was saved with these weights."


def reconcile_source(folder: Path, skeleton: Any) -> list[Finding]:
    """Refuse a source that no loader would read completely, and return its lesser mismatches."""
    config, shapes = read_config(folder), plain_shapes(folder)
    findings = list(unnamed_class(config)) if shapes else []
    findings += shard_findings(folder)
    findings += reconcile_model(config, skeleton, shapes) if shapes else []
    refuse_errors(findings)
    return rules.summarized(findings)


def reconcile_model(config: Config, skeleton: Any, shapes: Shapes) -> Iterator[Finding]:
    placement = Placement(skeleton)
    views, conversions = placement.place(shapes)
    surplus = {finding.subject: finding for finding in surplus_experts(views, placement.state)}
    yield from surplus.values()
    for name in (name for name in views if name not in surplus):
        yield from _misfit(name, shapes[name], views[name], placement.state[views[name].parameter])
    filled = {name for conversion in conversions for name in conversion.parameters}
    for name in _unfilled(placement, views, filled):
        yield rules.WEIGHTS_KEPT.error(
            name,
            f"config.json describes a model with {name}, but the files lack it.",
            f"If a file that the index omits holds it, add that file to the index. {_MATCH_THEM}",
        )
    placed = {*views, *(name for conversion in conversions for name in conversion.sources)}
    parts = OptionalParts(config)
    skipped = re.compile("|".join([_SKIPPED, *(skeleton._keys_to_ignore_on_load_unexpected or ())]))
    strays = {n for n in shapes.keys() - placed if not parts.part_of(n) and not skipped.search(n)}
    dropped_layers = _whole_layers(strays, placed)
    for name in sorted(strays):
        if name in dropped_layers:
            message = f"The files hold {name}, but config.json has fewer layers, so it is unused."
            yield rules.CONFIG_KEPT.error(name, message, _MATCH_THEM)
        else:
            yield rules.TENSOR_NAMES.warning(
                name,
                f"The model that config.json describes has no place for {name}. transformers "
                "ignores it, and a server may ignore it or fail.",
                "If the model needs it, correct config.json. Otherwise, remove it from the files.",
            )


def _whole_layers(strays: Set[str], placed: Set[str]) -> set[str]:
    """Return the strays that make up a further decoder layer, with the same tensors as a real one.

    An MTP layer that the config doesn't declare has tensors of its own, so it doesn't count.
    """

    def by_layer(names: Set[str]) -> list[dict[str, str]]:
        layers: dict[Any, dict[str, str]] = defaultdict(dict)
        for name in names:
            if layer := decoder_layer(name):
                layers[layer][re.sub(r"\.\d+\.", ".", name, count=1)] = name
        return [*layers.values()]

    kinds = [layer.keys() for layer in by_layer(placed)]
    return {name for layer in by_layer(strays) if layer.keys() in kinds for name in layer.values()}


def surplus_experts(views: Mapping[str, ParameterView], state: Any) -> Iterator[Finding]:
    for name, view in views.items():
        if view.expert is not None and view.expert >= (count := len(state[view.parameter])):
            message = f"The files hold {name}, but config.json has only {count} experts."
            yield rules.CONFIG_KEPT.error(name, message, _MATCH_THEM)


def _misfit(
    name: str, stored: tuple[int, ...] | None, view: ParameterView, parameter: Any
) -> Iterator[Finding]:
    implied = tuple(view.view(parameter).shape)
    flipped = (*implied[:-2], *implied[:-3:-1]) if view.flips else implied
    if stored not in (None, implied, flipped):
        message = f"{name} has shape {stored}, but config.json implies {implied}."
        yield rules.CONFIG_KEPT.error(name, message, _MATCH_THEM)


def _unfilled(
    placement: Placement, views: Mapping[str, ParameterView], converted: set[str]
) -> Iterator[str]:
    """Yield the parameters, or single experts within them, that no stored tensor fills."""
    model, pieces = placement.model, defaultdict(list)
    for view in views.values():
        pieces[view.parameter].append(view)
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    optional = model._keys_to_ignore_on_load_missing or ()
    for name, parameter in placement.state.items():
        if name in converted or any(re.search(pattern, name) for pattern in optional):
            continue
        if name not in pieces:
            yield from [] if name in ties else [name]
            continue
        shares: dict[int | None, float] = defaultdict(float)
        for view in pieces[name]:
            shares[view.expert] += 1 / view.parts
        for expert in [None] if None in shares else range(len(parameter)):
            if round(shares[expert], 6) < 1:
                yield name if expert is None else f"expert {expert} of {name}"
