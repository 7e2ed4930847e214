"""Calibrating one decoder layer.

1. Run the original, and observe the inputs of its linears.
2. Choose the folds. `max` first finds what an error in each output costs.
3. Fit the linears that stand alone, a chunk at a time. Each further chunk takes another pass.
4. With a sequential method, fit the others in order.
5. Advance the streams, each in its own buffers.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quant_pipeline.calibration.codes import FittedLayer, LayerCodes
from quant_pipeline.calibration.folding.tracing import Wiring
from quant_pipeline.calibration.job import Job
from quant_pipeline.calibration.passes.chunks import Chunk, hessian_chunks, solver_bytes
from quant_pipeline.calibration.passes.independent import (
    fit_independently,
    shared_input_amax,
    split_by_format,
)
from quant_pipeline.calibration.passes.observed import ObservedLayer, fold_error, fold_layer
from quant_pipeline.calibration.passes.observer import CacheRanges, Observer
from quant_pipeline.calibration.passes.output_fisher import OutputFisher, output_fishers
from quant_pipeline.calibration.passes.partial_forward import (
    RESULT,
    ROUTING,
    Key,
    PartialForward,
    nothing,
)
from quant_pipeline.calibration.passes.sequential import fit_sequentially
from quant_pipeline.calibration.passes.streams import Streams
from quant_pipeline.checkpoint.files import DTYPES
from quant_pipeline.devices.copies import to_host
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import SOURCE
from quant_pipeline.formats.rounding import static_input_scale
from quant_pipeline.formats.scheme import FP8
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.runtime.finite import refuse_overflow
from quant_pipeline.runtime.layer import HiddenStates, Layer, LayerHook, Overlay
from quant_pipeline.runtime.lazy import LazyTensors, merged
from quant_pipeline.runtime.memory import has_room
from quant_pipeline.runtime.ranks import ranks


def calibrate_layer(job: Job, layer: Layer, wiring: Wiring, streams: Streams) -> FittedLayer:
    spec, method, original = job.spec, job.method, streams.original
    planned = {linear.name for linear in layer.linears} & job.plans[0].keys()
    _refuse_unreached(layer, wiring, planned)
    kept = [job.released(layer.linears, plan) for plan in job.plans]
    wiring = wiring.without_links_to(_never_folded(job, layer, kept))
    unordered = {*kept[0], *wiring.sharing_inputs_with(wiring.repeated)}
    if not (wiring.expert_roles and method.sequential_experts):
        unordered |= {linear.name for linear in layer.linears if linear.expert is not None}
    in_order = planned - unordered if method.sequential else set()
    alone = planned - in_order - set.intersection(*map(set, kept))

    chunks = hessian_chunks(layer, wiring, alone) if method.compensate else [Chunk(alone, [])]
    is_one_pass = len(chunks) == 1 and not in_order and not spec.kv_cache
    forwards = _forwards(layer, wiring, streams, in_order, is_one_pass, chunks)

    def observe(leaders: list[str], chunk: Chunk) -> Observer:
        observer = Observer(
            layer, wiring, leaders, chunk.leaders, streams.tokens, method.weigh_tokens
        )
        for index, batch in enumerate(original):
            if chunk is not chunks[0]:
                layer.call(batch, observer)
            else:
                _run_original(layer, original, index, forwards[index], observer, is_one_pass)
        observer.finish()
        return observer

    observer = observe([group[0] for group in wiring.inputs], chunks[0])
    # A refit keeps the folds that its plan was chosen on.
    folded_for = job.formats(spec.plan(), planned)
    fishers = _fishers(job, layer, wiring, streams)
    rows = {name: w for one in fishers.values() for name, w in one.row_weights().items()}
    observed = fold_layer(
        layer, wiring, observer.inputs, folded_for, job.method_for, spec.rotate, rows
    )
    stored = LazyTensors(
        {name: partial(_as_stored, job, observed, name) for name in observed.folded}
    )
    refuse_overflow(f"Once smoothed, {layer.name}", stored.values())

    amax = shared_input_amax(observed)
    candidates = [_with_input_scales(own, observed, amax) for own in kept]
    for chunk in chunks:
        hessians = (observer if chunk is chunks[0] else observe(chunk.leaders, chunk)).hessians
        for plan, fitted in zip(job.plans, candidates, strict=True):
            formats = job.formats(plan, chunk.linears - fitted.keys())
            fitted |= fit_independently(observed, formats, hessians, amax, job.method_for)
        hessians.clear()
    cache_scales = _cache_scales(layer, stored, original) if spec.kv_cache else {}

    if streams.quantized:
        so_far = LayerCodes(candidates[0], stored, cache_scales).overlay(spec.rotate, layer.device)
        candidates[0] |= fit_sequentially(
            observed,
            layer.with_overlay(so_far),
            forwards,
            streams.quantized,
            job.formats(job.plans[0], in_order),
            job.method_for,
            fishers,
            streams.probe,
            solver_bytes(layer.linears),
        )
        refuse_overflow(f"Once quantized, {layer.name}", (one.hidden for one in streams.quantized))
    for index, _ in () if is_one_pass else enumerate(original):
        original.overwrite(index, forwards[index].finish(layer))

    weights = {f"{name}.weight" for name in planned}
    changed = {name: to_host(stored[name]) for name in stored if name not in weights}
    may_stay = spec.wider is not None or SOURCE in job.plans[0].values()
    unquantized = {name: to_host(stored[name]) for name in stored if may_stay and name in weights}
    facts = _input_facts(observed, planned) | {"kept_as_released": len(kept[0])}
    if ranks().is_first:
        error = fold_error(layer, merged(observed.folded, changed), streams.probe)
        facts["fold_error"] = {layer.name: error}
    streams.advance_probe(layer)
    return FittedLayer(candidates, unquantized, changed, cache_scales, facts)


def _forwards(
    layer: Layer,
    wiring: Wiring,
    streams: Streams,
    in_order: set[str],
    is_one_pass: bool,
    chunks: list[Chunk],
) -> list[PartialForward]:
    """The original's batches. If there is room, they remember what is needed of them later."""
    needed: set[Key] = {RESULT}
    dense = in_order - {linear.name for linear in layer.linears if linear.expert is not None}
    needed.update(("input", name) for name in wiring.leaders(dense))
    needed.update(ROUTING[:1] if dense != in_order else ())
    needed.update(("output", name) for name in wiring.writers if in_order)
    remembers = nothing
    if not is_one_pass and len(chunks) == 1:
        trial = PartialForward(streams.probe, needed.__contains__)
        trial.run(layer, LayerHook())
        size = trial.nbytes * streams.original.token_count // streams.probe.tokens.numel()
        later = chunks[0].nbytes + layer.nbytes + solver_bytes(layer.linears)
        remembers = needed.__contains__ if has_room(size + later, layer.device) else nothing  # type: ignore[assignment]
    return [PartialForward(batch, remembers) for batch in streams.original.batches]


def _fishers(job: Job, layer: Layer, wiring: Wiring, streams: Streams) -> dict[str, OutputFisher]:
    """Of the same matrices whatever the search has chosen, so that a refit folds alike."""
    if not job.method.needs_gradients:
        return {}
    dense = {linear.name: linear for linear in layer.linears if linear.expert is None}
    formats = job.formats(job.spec.plan(), dense.keys() & job.plans[0].keys())
    groups = ([dense[name] for name in group if name in dense] for group in wiring.inputs)
    matrices = [one for group in groups for one in split_by_format(group, formats).values()]
    return output_fishers(layer, matrices, streams.original, streams.gradients.pop(layer.index))


def _run_original(
    layer: Layer,
    states: HiddenStates,
    index: int,
    forward: PartialForward,
    observer: Observer,
    advance: bool,
) -> None:
    following = forward.run(layer, observer)
    refuse_overflow(layer.name, [following.hidden])
    if advance:
        states.overwrite(index, following)


def _never_folded(job: Job, layer: Layer, kept: list[dict[str, QuantizedWeight]]) -> set[str]:
    """A refit must fold as the first calibration did, so it goes by the recipe's candidates."""
    plans = [job.spec.plan(format) for format in {job.spec.format, job.spec.wider}]
    others = (job.released(layer.linears, plan) for plan in plans if plan not in job.plans)
    return set().union(*kept, *others)


def _with_input_scales(
    weights: dict[str, QuantizedWeight], observed: ObservedLayer, amax: dict[str, Tensor]
) -> dict[str, QuantizedWeight]:
    peaks = {role: peak.cpu() for role, peak in amax.items()}
    roles = {linear.name: group[0].role for group in observed.groups for linear in group}
    return {
        name: replace(
            one, input_scale=static_input_scale(peaks[roles[name]], one.format.calibrated_inputs)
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


def _as_stored(job: Job, observed: ObservedLayer, name: str) -> Tensor:
    linear = job.model.inventory.linears.get(name.removesuffix(".weight"))
    dtype = job.model.headers[linear.source if linear else name].dtype
    return observed.folded[name].to(getattr(torch, DTYPES[dtype][1]))


def _cache_scales(
    layer: Layer, folded: LazyTensors, states: HiddenStates
) -> dict[str, tuple[Tensor, Tensor]]:
    """Measured on the folded layer, since a fold may have changed the values' basis."""
    attention = next((name for name in layer.views if ".self_attn." in name), None)
    if attention is None:
        return {}
    layer, ranges = layer.with_overlay(Overlay(folded)), CacheRanges()
    for batch in states:
        layer.call(batch, ranges)
    peaks = [one for one in ranks().gather(ranges.amax) if one is not None]
    scales = static_input_scale(torch.stack(peaks).amax(0).cpu(), FP8) if peaks else None
    module = attention.partition(".self_attn.")[0] + ".self_attn"
    return {} if scales is None else {module: (scales[0], scales[1])}


def _input_facts(observed: ObservedLayer, planned: set[str]) -> dict[str, Any]:
    inputs = {one.name: observed.inputs[own[0].name] for own in observed.groups for one in own}
    return {
        "tokens": {name: inputs[name].tokens for name in sorted(planned)},
        "input_peak": {name: inputs[name].amax.max().item() for name in sorted(planned)},
    }
