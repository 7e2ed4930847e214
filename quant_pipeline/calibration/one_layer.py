"""Calibrate one decoder layer, in five steps.

1. Run the original layer, and observe the inputs of its linear layers.
2. Choose the folds. `max` first measures what an error in each output costs.
3. Fit the linear layers that need only the original's inputs, and the KV cache scales.
4. With a sequential method, fit the other linear layers in forward order.
5. Advance the hidden states to the next layer, in place.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quant_pipeline.calibration.codes import FittedLayer, LayerCodes
from quant_pipeline.calibration.folding.tracing import Wiring
from quant_pipeline.calibration.job import Job
from quant_pipeline.calibration.passes.chunks import Chunk, solver_bytes
from quant_pipeline.calibration.passes.independent import (
    fit_independently,
    shared_input_amax,
    split_by_format,
)
from quant_pipeline.calibration.passes.observed import ObservedLayer, fold_error, fold_layer
from quant_pipeline.calibration.passes.observer import CacheRanges, Observer
from quant_pipeline.calibration.passes.output_fisher import output_fishers
from quant_pipeline.calibration.passes.partial_forward import PartialForward
from quant_pipeline.calibration.passes.schedule import Schedule, original_forwards, schedule_layer
from quant_pipeline.calibration.passes.sequential import fit_sequentially
from quant_pipeline.calibration.passes.streams import Streams
from quant_pipeline.calibration.solvers.two_sided import OutputFisher
from quant_pipeline.checkpoint.files import DTYPES
from quant_pipeline.devices.copies import to_host
from quant_pipeline.formats import SOURCE
from quant_pipeline.formats.rounding import static_input_scale
from quant_pipeline.formats.scheme import FP8
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.runtime.finite import refuse_overflow
from quant_pipeline.runtime.layer import Batch, HiddenStates, Layer, Overlay
from quant_pipeline.runtime.lazy import LazyTensors, merged
from quant_pipeline.runtime.ranks import ranks


class _Folded(NamedTuple):
    observed: ObservedLayer
    # The tensors that the folds changed, cast to the dtypes of the source's files.
    stored: LazyTensors
    # Empty unless the method uses gradients.
    fishers: dict[str, OutputFisher]


class _Fitted(NamedTuple):
    # The codes for each of the job's plans.
    candidates: list[dict[str, QuantizedWeight]]
    cache_scales: dict[str, tuple[Tensor, Tensor]]


def calibrate_layer(job: Job, layer: Layer, wiring: Wiring, streams: Streams) -> FittedLayer:
    schedule, probe = schedule_layer(job, layer, wiring), streams.probe

    observer, forwards = _observe_original(job, schedule, streams)
    folded = _choose_folds(job, schedule, streams, observer)
    fitted = _fit_independent(job, schedule, streams, folded, observer)
    fitted = _fit_sequential(job, schedule, streams, folded, fitted, forwards)
    _advance_original(schedule, streams, forwards)

    return _layer_to_store(job, schedule, folded, fitted, probe)


def _observe_original(
    job: Job, schedule: Schedule, streams: Streams
) -> tuple[Observer, list[PartialForward]]:
    """Step 1: collect statistics for every input, and Hessians for the first chunk."""
    layer, forwards = schedule.layer, original_forwards(schedule, streams)
    leaders = [group[0] for group in schedule.wiring.inputs]
    observer = _observer(job, schedule, streams, leaders, schedule.chunks[0].leaders)
    for index, _ in enumerate(streams.original):
        output = forwards[index].run(layer, observer)
        refuse_overflow(layer.name, [output.hidden])
        if schedule.is_one_pass:
            streams.original.overwrite(index, output)
        del output  # Free it before the next batch runs.
    observer.finish()
    return observer, forwards


def _choose_folds(job: Job, schedule: Schedule, streams: Streams, observer: Observer) -> _Folded:
    """Step 2: choose smoothing scales for the spec's base formats.

    A refit ignores its own mixed plan here, so that it keeps the folds that the search measured.
    """
    layer, wiring, spec = schedule.layer, schedule.wiring, job.spec
    formats = job.formats(spec.plan(), schedule.planned)
    fishers = _fishers(job, layer, wiring, streams)
    rows = {name: w for fisher in fishers.values() for name, w in fisher.row_weights().items()}
    observed = fold_layer(
        layer, wiring, observer.inputs, formats, job.method_for, spec.rotate, rows
    )
    stored = LazyTensors(
        {name: partial(_in_source_dtype, job, observed, name) for name in observed.folded}
    )
    refuse_overflow(f"Once smoothed, {layer.name}", stored.values())
    return _Folded(observed, stored, fishers)


def _fit_independent(
    job: Job, schedule: Schedule, streams: Streams, folded: _Folded, observer: Observer
) -> _Fitted:
    """Step 3: fit one chunk at a time. Each chunk after the first takes another pass."""
    observed, amax = folded.observed, shared_input_amax(folded.observed)
    candidates = [_with_input_scales(codes, observed, amax) for codes in schedule.prequantized]
    for chunk in schedule.chunks:
        is_first = chunk is schedule.chunks[0]
        hessians = observer.hessians if is_first else _hessians(job, schedule, streams, chunk)
        for plan, codes in zip(job.plans, candidates, strict=True):
            formats = job.formats(plan, chunk.linears - codes.keys())
            codes |= fit_independently(observed, formats, hessians, amax, job.method_for)
        hessians.clear()
    if not job.spec.kv_cache:
        return _Fitted(candidates, {})
    return _Fitted(candidates, _cache_scales(schedule.layer, folded.stored, streams.original))


def _fit_sequential(
    job: Job,
    schedule: Schedule,
    streams: Streams,
    folded: _Folded,
    fitted: _Fitted,
    forwards: list[PartialForward],
) -> _Fitted:
    """Step 4: fit the remaining linear layers, which also advances the quantized hidden states."""
    if not streams.quantized:
        return fitted
    layer, (codes, *other_candidates) = schedule.layer, fitted.candidates
    so_far = LayerCodes(codes, folded.stored, fitted.cache_scales)
    remaining = fit_sequentially(
        folded.observed,
        layer.with_overlay(so_far.overlay(job.spec.rotate, layer.device)),
        forwards,
        streams.quantized,
        job.formats(job.plans[0], schedule.sequential),
        job.method_for,
        folded.fishers,
        streams.probe,
        solver_bytes(layer.linears),
    )
    refuse_overflow(f"Once quantized, {layer.name}", (batch.hidden for batch in streams.quantized))
    return fitted._replace(candidates=[codes | remaining, *other_candidates])


def _advance_original(schedule: Schedule, streams: Streams, forwards: list[PartialForward]) -> None:
    """Step 5: replace the original's hidden states with the layer's output, unless step 1 did."""
    if not schedule.is_one_pass:
        for index, _ in enumerate(streams.original):
            streams.original.overwrite(index, forwards[index].finish(schedule.layer))
    streams.advance_probe(schedule.layer)


def _layer_to_store(
    job: Job, schedule: Schedule, folded: _Folded, fitted: _Fitted, probe: Batch
) -> FittedLayer:
    """Collect the codes, the folded tensors and the figures that the checks need."""
    layer, observed, stored = schedule.layer, folded.observed, folded.stored
    weights = {f"{name}.weight" for name in schedule.planned}
    changed = {name: to_host(stored[name]) for name in stored if name not in weights}
    may_skip = job.spec.wider is not None or SOURCE in job.plans[0].values()
    unquantized = {name: to_host(stored[name]) for name in stored if may_skip and name in weights}
    facts = _input_facts(observed, schedule.planned)
    facts["kept_as_released"] = len(schedule.prequantized[0])
    if ranks().is_first:
        error = fold_error(layer, merged(observed.folded, changed), probe)
        facts["fold_error"] = {layer.name: error}
    return FittedLayer(fitted.candidates, unquantized, changed, fitted.cache_scales, facts)


def _observer(
    job: Job, schedule: Schedule, streams: Streams, leaders: list[str], hessians: list[str]
) -> Observer:
    layer, wiring = schedule.layer, schedule.wiring
    return Observer(layer, wiring, leaders, hessians, streams.tokens, job.method.weigh_tokens)


def _hessians(job: Job, schedule: Schedule, streams: Streams, chunk: Chunk) -> dict[str, Tensor]:
    """Run the original layer again, to accumulate the Hessians of one more chunk."""
    observer = _observer(job, schedule, streams, chunk.leaders, chunk.leaders)
    for batch in streams.original:
        schedule.layer.call(batch, observer)
    observer.finish()
    return observer.hessians


def _fishers(job: Job, layer: Layer, wiring: Wiring, streams: Streams) -> dict[str, OutputFisher]:
    """Return the output Fisher matrices, if the method uses gradients.

    Linear layers are grouped by the spec's base formats, so that a refit chooses the same folds.
    """
    if not job.method.needs_gradients:
        return {}
    dense = {linear.name: linear for linear in layer.linears if linear.expert is None}
    formats = job.formats(job.spec.plan(), dense.keys() & job.plans[0].keys())
    groups = ([dense[name] for name in group if name in dense] for group in wiring.inputs)
    matrices = [matrix for group in groups for matrix in split_by_format(group, formats).values()]
    return output_fishers(layer, matrices, streams.original, streams.gradients.pop(layer.index))


def _with_input_scales(
    weights: dict[str, QuantizedWeight], observed: ObservedLayer, amax: dict[str, Tensor]
) -> dict[str, QuantizedWeight]:
    """Add calibrated input scales to codes that were reused from a pre-quantized source."""
    peaks = {role: peak.cpu() for role, peak in amax.items()}
    roles = {linear.name: group[0].role for group in observed.groups for linear in group}
    return {
        name: replace(
            weight,
            input_scale=static_input_scale(peaks[roles[name]], weight.format.calibrated_inputs),
        )
        for name, weight in weights.items()
    }


def _in_source_dtype(job: Job, observed: ObservedLayer, name: str) -> Tensor:
    linear = job.model.inventory.linears.get(name.removesuffix(".weight"))
    dtype = job.model.headers[linear.source if linear else name].dtype
    return observed.folded[name].to(getattr(torch, DTYPES[dtype][1]))


def _cache_scales(
    layer: Layer, folded: LazyTensors, states: HiddenStates
) -> dict[str, tuple[Tensor, Tensor]]:
    """Measure FP8 KV cache scales on the folded layer, because a fold may rescale the values."""
    attention = next((name for name in layer.views if ".self_attn." in name), None)
    if attention is None:
        return {}
    layer, ranges = layer.with_overlay(Overlay(folded)), CacheRanges()
    for batch in states:
        layer.call(batch, ranges)
    peaks = [amax for amax in ranks().gather(ranges.amax) if amax is not None]
    scales = static_input_scale(torch.stack(peaks).amax(0).cpu(), FP8) if peaks else None
    module = attention.partition(".self_attn.")[0] + ".self_attn"
    return {} if scales is None else {module: (scales[0], scales[1])}


def _input_facts(observed: ObservedLayer, planned: set[str]) -> dict[str, Any]:
    inputs = {
        linear.name: observed.inputs[group[0].name] for group in observed.groups for linear in group
    }
    return {
        "tokens": {name: inputs[name].tokens for name in sorted(planned)},
        "input_peak": {name: inputs[name].amax.max().item() for name in sorted(planned)},
    }
