"""Calibration from the first layer to the last, with one layer in memory."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quant_pipeline.calibration import resume
from quant_pipeline.calibration.codes import (
    Codes,
    LayerCodes,
    layer_file,
    write_description,
    write_layer,
)
from quant_pipeline.calibration.fitting import input_scale
from quant_pipeline.calibration.independent import fit_independently
from quant_pipeline.calibration.observed import fold_error, fold_layer
from quant_pipeline.calibration.sequential import fit_sequentially
from quant_pipeline.calibration.statistics import CacheRanges, Observer
from quant_pipeline.calibration.tracing import Tracer, Wiring
from quant_pipeline.calibration.tuning import Tuning, tuning_for
from quant_pipeline.errors import Refusal
from quant_pipeline.findings import Outcome
from quant_pipeline.formats import FORMATS, SOURCE, Format, get_format
from quant_pipeline.models.files import DTYPES
from quant_pipeline.models.layer import Batch, Layer, Overlay, Stream
from quant_pipeline.models.streaming import StreamedModel
from quant_pipeline.progress import track
from quant_pipeline.recipe import Recipe

PROBE_TOKENS = 32


@dataclass(frozen=True)
class Job:
    model: StreamedModel
    recipe: Recipe
    tuning: Tuning
    # The plan to fit, then any others whose codes are wanted on the same folds.
    plans: list[dict[str, str]]
    out: Path

    def formats(self, plan: dict[str, str], layer: Layer) -> dict[str, Format]:
        return {
            linear.name: get_format(plan[linear.name], self.recipe.int4_group)
            for linear in layer.linears
            if plan.get(linear.name, SOURCE) != SOURCE
        }


def calibrate(
    source: Path,
    tokens: Tensor,
    recipe: Recipe,
    out: Path,
    device: str,
    tuning: Tuning | None = None,
) -> Outcome:
    """Codes for every linear in the recipe's format, and in the wider one if it has one."""
    tuning = tuning or tuning_for(recipe.method, recipe.format)
    plans = [dict.fromkeys(recipe.linears, recipe.format)]
    if recipe.wider is not None:
        plans.append(dict.fromkeys(recipe.linears, recipe.wider))
        # A candidate can't be fitted to neighbours that the search hasn't chosen yet.
        tuning = replace(tuning, sequential=False)
    return _run(Job(StreamedModel(source, device), recipe, tuning, plans, out), tokens)


def refit(
    source: Path, tokens: Tensor, recipe: Recipe, plan: dict[str, str], out: Path, device: str
) -> Outcome:
    """Codes for one mixed plan, each linear fitted to the neighbours that it really has."""
    tuning = tuning_for(recipe.method, recipe.format)
    return _run(Job(StreamedModel(source, device), recipe, tuning, [plan], out), tokens)


@torch.no_grad()
def _run(job: Job, tokens: Tensor) -> Outcome:
    from quant_pipeline.checks.calibration import check_calibration

    # Hessians need all of float32, and CUDA may have been told to use less.
    torch.set_float32_matmul_precision("highest")
    model, count = job.model, job.model.inventory.layer_count
    job.out.mkdir(parents=True, exist_ok=True)
    probe = model.embed(tokens[:1, :PROBE_TOKENS]).batches[0]
    tracer = Tracer(model, probe)
    first, streams = resume.load(job.out, [model.embed(tokens)] * (1 + job.tuning.sequential))
    for index in track(range(first, count), "Calibrating"):
        hidden = streams[0].batches[0].hidden[:1, :PROBE_TOKENS].to(model.device, torch.float32)
        with model.layer(index) as layer:
            wiring = tracer.wiring(layer)
            streams = _calibrate_layer(job, layer, wiring, streams, replace(probe, hidden=hidden))
        resume.save(job.out, index + 1, streams)
    write_description(job.out, job.recipe, job.plans[0], count)
    resume.forget(job.out)

    codes = Codes(job.out)
    layers = [codes.facts(index) for index in range(count)]
    facts = {
        key: {name: value for layer in layers for name, value in layer[key].items()}
        for key in ("fold_error", "tokens", "weight_error")
    }
    return Outcome(facts, check_calibration(codes, facts))


def _calibrate_layer(
    job: Job, layer: Layer, wiring: Wiring, streams: list[Stream], probe: Batch
) -> list[Stream]:
    """Write one layer's file. Streams are the original's and, if fitted to, the quantized one's."""
    recipe, tuning = job.recipe, job.tuning
    planned = {linear.name for linear in layer.linears} & job.plans[0].keys()
    _refuse_unreached(layer, wiring, planned)
    experts = {linear.name for linear in layer.linears if linear.expert is not None}
    # The two streams route tokens to different experts, so experts can't be fitted across them.
    in_order = planned - experts if tuning.sequential else set()

    def leaders(names: set[str]) -> set[str]:
        return {group[0] for group in wiring.inputs if names.intersection(group)}

    hessians = leaders(planned - in_order) if tuning.compensate else set()
    tokens = sum(batch.tokens.numel() for batch in streams[0])
    observer = Observer(wiring, tokens, hessians, leaders(in_order), tuning.weigh_tokens)
    following = [layer.run(streams[0], observer)]
    observer.finish()

    format = get_format(recipe.format, recipe.int4_group)
    observed = fold_layer(layer, wiring, observer, planned, format, tuning, recipe.rotate)
    stored = {name: _as_stored(job.model, name, t) for name, t in observed.folded.items()}
    folded = layer.with_overlay(Overlay(stored))
    cache_scales = _cache_scales(folded, streams[0]) if recipe.kv_cache else {}

    candidates = []
    for plan in job.plans:
        formats = job.formats(plan, layer)
        alone = {name: formats[name] for name in formats.keys() - in_order}
        weights = fit_independently(observed, alone, tuning)
        if tuning.sequential:
            start = folded.with_overlay(
                LayerCodes(weights, {}, cache_scales).overlay(recipe.rotate)
            )
            rest = {name: formats[name] for name in formats.keys() & in_order}
            fitted, quantized = fit_sequentially(observed, start, *streams, rest, tuning)
            weights |= fitted
            following.append(quantized)
        candidates += weights.items()

    weight_names = {f"{name}.weight" for name in planned}
    changed = {name: t for name, t in stored.items() if name not in weight_names}
    may_stay = recipe.wider is not None or SOURCE in job.plans[0].values()
    unquantized = {name: t for name, t in stored.items() if name in weight_names and may_stay}
    linears = {linear.name: linear for linear in layer.linears}
    inputs = {one.name: observed.inputs(group[0]) for group in observed.groups() for one in group}
    facts: dict[str, Any] = {
        "fold_error": {layer.name: fold_error(layer, observed.folded | changed, probe)},
        "tokens": {name: inputs[name].tokens for name in sorted(planned)},
        "input_peak": {name: inputs[name].peaks.max().item() for name in sorted(planned)},
        "weight_error": {
            name: _relative_error(weight.dequantize(), observed.weight([linears[name]]))
            for name, weight in candidates
            if weight.format.name == job.plans[0][name]
        },
    }
    file = layer_file(job.out, layer.index)
    write_layer(file, candidates, unquantized, changed, cache_scales, facts)
    return following


def _refuse_unreached(layer: Layer, wiring: Wiring, planned: set[str]) -> None:
    if unreached := sorted(planned.intersection(wiring.unreached)):
        raise Refusal(
            f"{layer.name} never multiplies text by {unreached[0]} as a linear layer, so it "
            "can't be calibrated.",
            "Leave it alone with --exclude.",
        )


def _as_stored(model: StreamedModel, name: str, tensor: Tensor) -> Tensor:
    linear = model.inventory.linears.get(name.removesuffix(".weight"))
    dtype = model.headers[name if name in model.headers or not linear else linear.source].dtype
    return tensor.to(getattr(torch, DTYPES[dtype][1]))


def _cache_scales(layer: Layer, stream: Stream) -> dict[str, tuple[Tensor, Tensor]]:
    ranges = CacheRanges()
    for batch in stream:
        layer.call(batch, ranges)
    attention = next((name for name in layer.slots if ".self_attn." in name), None)
    if ranges.peaks is None or attention is None:
        return {}
    scales = input_scale(ranges.peaks, FORMATS["fp8"])
    assert scales is not None
    return {attention.partition(".self_attn.")[0] + ".self_attn": (scales[0], scales[1])}


def _relative_error(got: Tensor, want: Tensor) -> float:
    return ((got - want).norm() / want.norm().clamp(min=1e-30)).item()
