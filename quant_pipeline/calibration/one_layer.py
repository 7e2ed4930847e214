"""Calibrating one decoder layer: observe, fold, fit, write."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quant_pipeline.calibration.codes import LayerCodes, layer_file, write_layer
from quant_pipeline.calibration.independent import fit_independently
from quant_pipeline.calibration.job import Job
from quant_pipeline.calibration.observed import ObservedLayer, fold_error, fold_layer
from quant_pipeline.calibration.observer import CacheRanges, Observer
from quant_pipeline.calibration.sequential import fit_sequentially
from quant_pipeline.calibration.tracing import Wiring
from quant_pipeline.checkpoint.files import DTYPES
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import SOURCE
from quant_pipeline.formats.rounding import static_input_scale
from quant_pipeline.formats.scheme import FP8
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.finite import refuse_overflow
from quant_pipeline.models.layer import Batch, HiddenStates, Layer, Overlay
from quant_pipeline.models.streaming import StreamedModel


def calibrate_layer(
    job: Job, layer: Layer, wiring: Wiring, paths: list[HiddenStates], probe: Batch
) -> list[HiddenStates]:
    """Write the layer's file, and advance the original's stream and any quantized one."""
    recipe, method = job.recipe, job.method
    planned = {linear.name for linear in layer.linears} & job.plans[0].keys()
    _refuse_unreached(layer, wiring, planned)
    kept = [job.released(layer.linears, plan) for plan in job.plans]
    wiring = wiring.without_links_to(_never_folded(job, layer, kept))
    # The two streams route tokens to different experts, so experts can't be fitted across them.
    experts = {linear.name for linear in layer.linears if linear.expert is not None}
    unordered = {*experts, *kept[0], *wiring.sharing_inputs_with(wiring.repeated)}
    in_order = planned - unordered if method.sequential else set()
    alone = planned - in_order

    tokens = sum(batch.tokens.numel() for batch in paths[0])
    hessians = alone - set.intersection(*map(set, kept)) if method.compensate else set()
    observer = Observer(wiring, tokens, hessians, in_order, method.weigh_tokens)
    following = [layer.run(paths[0], observer)]
    refuse_overflow(layer.name, (batch.hidden for batch in following[0]))
    observer.finish()
    # A refit keeps the folds that its plan was chosen on.
    folded_for = job.formats(recipe.plan(), planned)
    observed = fold_layer(layer, wiring, observer, folded_for, job.method_for, recipe.rotate)
    stored = {name: _as_stored(job.model, name, t) for name, t in observed.folded.items()}
    refuse_overflow(f"Once smoothed, {layer.name}", stored.values())
    folded = layer.with_overlay(Overlay(stored))
    cache_scales = _cache_scales(folded, paths[0]) if recipe.kv_cache else {}

    candidates = [
        fit_independently(observed, job.formats(plan, alone - own.keys()), job.method_for)
        | _with_input_scales(own, observed)
        for plan, own in zip(job.plans, kept, strict=True)
    ]
    if method.sequential:
        so_far = LayerCodes(candidates[0], {}, cache_scales).overlay(recipe.rotate)
        formats = job.formats(job.plans[0], in_order)
        original, quantized = paths
        fitted, quantized = fit_sequentially(
            observed, folded.with_overlay(so_far), original, quantized, formats, job.method_for
        )
        candidates.append(fitted)
        refuse_overflow(f"Once quantized, {layer.name}", (batch.hidden for batch in quantized))
        following.append(quantized)
    weights = {f"{name}.weight" for name in planned}
    changed = {name: tensor for name, tensor in stored.items() if name not in weights}
    may_stay = recipe.wider is not None or SOURCE in job.plans[0].values()
    unquantized = {name: stored[name] for name in weights & stored.keys() if may_stay}
    facts = _input_facts(observed, planned)
    facts["fold_error"] = {layer.name: fold_error(layer, observed.folded | changed, probe)}
    facts["kept_as_released"] = len(kept[0])
    file = layer_file(job.out, layer.index)
    write_layer(file, candidates, unquantized, changed, cache_scales, facts)
    return following


def _never_folded(job: Job, layer: Layer, kept: list[dict[str, QuantizedWeight]]) -> set[str]:
    """A refit must fold as the first calibration did, so it goes by the recipe's candidates."""
    plans = [job.recipe.plan(format) for format in {job.recipe.format, job.recipe.wider}]
    others = (job.released(layer.linears, plan) for plan in plans if plan not in job.plans)
    return set().union(*kept, *others)


def _with_input_scales(
    weights: dict[str, QuantizedWeight], observed: ObservedLayer
) -> dict[str, QuantizedWeight]:
    """Engines keep one input scale for all of a layer's experts."""
    peaks: dict[str, list[Tensor]] = defaultdict(list)
    roles: dict[str, str] = {}
    for group in observed.groups() if weights else ():
        peaks[group[0].role].append(observed.inputs(group[0]).amax.max())
        roles |= {linear.name: group[0].role for linear in group}
    amax = {role: torch.stack(own).max() for role, own in peaks.items()}
    return {
        name: replace(
            one, input_scale=static_input_scale(amax[roles[name]], one.format.calibrated_inputs)
        )
        for name, one in weights.items()
    }


def _refuse_unreached(layer: Layer, wiring: Wiring, planned: set[str]) -> None:
    if unreached := sorted(planned.intersection(wiring.unreached)):
        raise Refusal(
            f"{layer.name} never multiplies text by {unreached[0]} as a linear layer, so it "
            "can't be calibrated.",
            "Leave it alone with --exclude.",
        )


def _as_stored(model: StreamedModel, name: str, tensor: Tensor) -> Tensor:
    linear = model.inventory.linears.get(name.removesuffix(".weight"))
    dtype = model.headers[linear.source if linear else name].dtype
    return tensor.to(getattr(torch, DTYPES[dtype][1]))


def _cache_scales(layer: Layer, states: HiddenStates) -> dict[str, tuple[Tensor, Tensor]]:
    """Measured on the folded layer, since a fold may have changed the values' basis."""
    attention = next((name for name in layer.views if ".self_attn." in name), None)
    if attention is None:
        return {}
    ranges = CacheRanges()
    for batch in states:
        layer.call(batch, ranges)
    scales = None if ranges.amax is None else static_input_scale(ranges.amax, FP8)
    module = attention.partition(".self_attn.")[0] + ".self_attn"
    return {} if scales is None else {module: (scales[0], scales[1])}


def _input_facts(observed: ObservedLayer, planned: set[str]) -> dict[str, Any]:
    inputs = {one.name: observed.inputs(group[0]) for group in observed.groups() for one in group}
    return {
        "tokens": {name: inputs[name].tokens for name in sorted(planned)},
        "input_peak": {name: inputs[name].amax.max().item() for name in sorted(planned)},
    }
