"""Calibrate one decoder layer, in five steps.

1. Run the original layer, and observe the inputs of its linear layers.
2. Choose the folds. `max` first measures what an error in each output costs.
3. Fit the linear layers that need only the original's inputs, and the KV cache scales.
4. With a sequential method, fit the other linear layers in forward order.
5. Advance the hidden states to the next layer, in place.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quant_pipeline.calibration.codes import FittedLayer, LayerCodes
from quant_pipeline.calibration.folding.tracing import Wiring
from quant_pipeline.calibration.job import Job
from quant_pipeline.calibration.passes.chunks import Chunk
from quant_pipeline.calibration.passes.expert_groups import fit_experts_independently
from quant_pipeline.calibration.passes.independent import fit_independently, split_by_format
from quant_pipeline.calibration.passes.observed import ObservedLayer, fold_error, fold_layer
from quant_pipeline.calibration.passes.observer import CacheRanges, ExpertObserver, Inputs, Observer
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
from quant_pipeline.models.experts import SECOND
from quant_pipeline.runtime.experts import Routed, run_experts
from quant_pipeline.runtime.finite import refuse_overflow
from quant_pipeline.runtime.layer import Batch, HiddenStates, Layer, Overlay
from quant_pipeline.runtime.lazy import LazyTensors, merged
from quant_pipeline.runtime.memory import has_room, home_for
from quant_pipeline.runtime.ranks import ranks


@dataclass
class _Original:
    """What the first pass of the original layer leaves for the later steps."""

    # With the output of the routed experts supplied, so that no later pass runs them.
    states: HiddenStates
    inputs: dict[str, Inputs]
    # What the routed experts are given, for as long as any remain to be fitted independently.
    routed: Routed | None
    # Those of the first chunk.
    hessians: dict[str, Tensor] = field(default_factory=dict)
    forwards: list[PartialForward] = field(default_factory=list)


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

    original = _observe_original(job, schedule, streams)
    folded = _choose_folds(job, schedule, streams, original)
    fitted = _fit_independent(job, schedule, streams, folded, original)
    fitted = _fit_sequential(job, schedule, streams, folded, fitted, original.forwards)
    _advance_original(schedule, streams, original.forwards)

    return _layer_to_store(job, schedule, folded, fitted, probe)


def _observe_original(job: Job, schedule: Schedule, streams: Streams) -> _Original:
    """Step 1: collect statistics for every input, and Hessians for the first chunk."""
    layer, original = schedule.layer, _observe_experts(job, schedule, streams)
    original.forwards = original_forwards(schedule, streams, original.states)
    leaders = [group[0] for group in schedule.wiring.inputs if not layer.is_routed(group[0])]
    observer = _observer(job, schedule, streams, leaders, schedule.chunks[0].leaders)
    for index, _ in enumerate(streams.original):
        output = original.forwards[index].run(layer, observer)
        refuse_overflow(layer.name, [output.hidden])
        if schedule.is_one_pass:
            streams.original.overwrite(index, output)
        del output  # Free it before the next batch runs.
    observer.finish()
    original.inputs |= observer.inputs
    original.hessians = observer.hessians
    return original


def _observe_experts(job: Job, schedule: Schedule, streams: Streams) -> _Original:
    layer = schedule.layer
    if not layer.experts:
        return _Original(streams.original, {}, None)
    observer = ExpertObserver(layer, schedule.wiring, streams.tokens, job.method.weigh_tokens)
    routed = layer.route(streams.original)
    output, inputs = run_experts(layer, routed, observer), observer.finish(routed.dispatch.totals)
    kept = routed if schedule.independent_experts else None
    del routed
    # From here on it is read a batch at a time, which costs little from the host.
    reserve = streams.reserve_for(layer)
    if (
        schedule.sequential
        and output.device == layer.device
        and not has_room(reserve, layer.device)
    ):
        output = home_for(output.nbytes, layer.device, reserve)(output)
    return _Original(layer.supply(streams.original, output), inputs, kept)


def _choose_folds(job: Job, schedule: Schedule, streams: Streams, original: _Original) -> _Folded:
    """Step 2: choose smoothing scales for the spec's base formats.

    A refit ignores its own mixed plan here, so that it keeps the folds that the search measured.
    """
    layer, wiring, spec = schedule.layer, schedule.wiring, job.spec
    formats = job.formats(spec.plan(), schedule.planned)
    fishers = _fishers(job, layer, wiring, streams)
    rows = {name: w for fisher in fishers.values() for name, w in fisher.row_weights().items()}
    if fishers and layer.experts:  # The experts share the weights of their outputs.
        downs = [down.name for (down,) in layer.routed.products[SECOND]]
        rows |= dict.fromkeys(downs, rows[downs[0]])
    observed = fold_layer(
        layer, wiring, original.inputs, formats, job.method_for, spec.rotate, rows
    )
    stored = LazyTensors(
        {name: partial(_in_source_dtype, job, observed, name) for name in observed.folded}
    )
    refuse_overflow(f"Once smoothed, {layer.name}", (stored[n] for n in stored if layer.owns(n)))
    return _Folded(observed, stored, fishers)


def _fit_independent(
    job: Job, schedule: Schedule, streams: Streams, folded: _Folded, original: _Original
) -> _Fitted:
    """Step 3: fit one chunk at a time, and then the routed experts.

    Each chunk after the first takes another pass.
    """
    observed = folded.observed
    candidates = [_with_input_scales(codes, observed) for codes in schedule.prequantized]
    for chunk in schedule.chunks:
        if chunk is not schedule.chunks[0]:
            original.hessians = _hessians(job, schedule, streams, original.states, chunk)
        for plan, codes in zip(job.plans, candidates, strict=True):
            formats = job.formats(plan, chunk.linears - codes.keys())
            codes |= fit_independently(observed, formats, original.hessians, job.method_for)
        original.hessians.clear()
    if original.routed:
        plans = [
            job.formats(plan, schedule.independent_experts - reused)
            for plan, reused in zip(job.plans, schedule.reused, strict=True)
        ]
        fits = fit_experts_independently(
            observed, original.routed, plans, job.method_for, job.method
        )
        candidates = [codes | experts for codes, experts in zip(candidates, fits, strict=True)]
        original.routed = None
    if not job.spec.kv_cache:
        return _Fitted(candidates, {})
    return _Fitted(candidates, _cache_scales(schedule.layer, folded.stored, original.states))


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
        streams.reserve_for(layer),
    )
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
    """Collect the codes, the folded tensors and the figures that the checks need.

    Only rank 0 gets those of every expert.
    """
    layer, observed, stored = schedule.layer, folded.observed, folded.stored
    weights, own = {f"{name}.weight" for name in schedule.planned}, [*filter(layer.owns, stored)]
    changed = {name: to_host(stored[name]) for name in own if name not in weights}
    may_skip = job.spec.wider is not None or SOURCE in job.plans[0].values()
    unquantized = {name: to_host(stored[name]) for name in own if may_skip and name in weights}
    facts = _input_facts(observed, schedule.planned)
    facts["kept_as_released"] = len(schedule.reused[0])
    facts["fold_error"] = {layer.name: fold_error(layer, merged(observed.folded, changed), probe)}
    candidates = [
        # Formats are compared by identity, which pickling between ranks does not preserve.
        {name: replace(codes, format=job.spec.scheme(plan[name])) for name, codes in found.items()}
        for plan, found in zip(job.plans, _on_first(layer, *fitted.candidates), strict=True)
    ]
    unquantized, changed = _on_first(layer, unquantized, changed)
    by_producer = {fold.link.producer: fold for fold in observed.folds.values()}
    folds = [replace(fold, scale=to_host(fold.scale)) for fold in by_producer.values()]
    return FittedLayer(candidates, unquantized, changed, fitted.cache_scales, facts, folds)


def _on_first(layer: Layer, *tables: dict[str, Any]) -> list[dict[str, Any]]:
    """Send the entries of each rank's experts to rank 0."""

    def joined(table: dict[str, Any]) -> dict[str, Any]:
        routed = (name for name in table if layer.is_routed(name.removesuffix(".weight")))
        return table | ranks().merge_on_first({name: table[name] for name in routed})

    return [joined(table) if layer.experts else table for table in tables]


def _observer(
    job: Job, schedule: Schedule, streams: Streams, leaders: list[str], hessians: list[str]
) -> Observer:
    layer, wiring = schedule.layer, schedule.wiring
    return Observer(layer, wiring, leaders, hessians, streams.tokens, job.method.weigh_tokens)


def _hessians(
    job: Job, schedule: Schedule, streams: Streams, states: HiddenStates, chunk: Chunk
) -> dict[str, Tensor]:
    """Run the original layer again, to accumulate the Hessians of one more chunk."""
    observer = _observer(job, schedule, streams, chunk.leaders, chunk.leaders)
    for batch in states:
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
    weights: dict[str, QuantizedWeight], observed: ObservedLayer
) -> dict[str, QuantizedWeight]:
    """Add calibrated input scales to codes that were reused from a pre-quantized source."""
    peaks = {role: peak.cpu() for role, peak in observed.peaks.items()}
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
    leaders = {linear.name: group[0].name for group in observed.groups for linear in group}
    by_width: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for leader, inputs in observed.inputs.items():
        by_width[len(inputs.amax)][leader] = inputs.amax
    peaks: dict[str, float] = {}
    for alike in by_width.values():
        peaks |= zip(alike, torch.stack([*alike.values()]).amax(1).tolist(), strict=True)
    return {
        "tokens": {name: observed.inputs[leaders[name]].tokens for name in sorted(planned)},
        "input_peak": {name: peaks[leaders[name]] for name in sorted(planned)},
    }
