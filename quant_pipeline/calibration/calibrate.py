"""Calibration from the first layer to the last, with one layer in memory."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from quant_pipeline.calibration import resume
from quant_pipeline.calibration.checks import check_calibration
from quant_pipeline.calibration.codes import Codes, write_description
from quant_pipeline.calibration.data_free import round_weights
from quant_pipeline.calibration.head import calibrate_head
from quant_pipeline.calibration.job import Job
from quant_pipeline.calibration.methods import Method, method_for
from quant_pipeline.calibration.one_layer import calibrate_layer
from quant_pipeline.calibration.tracing import Tracer
from quant_pipeline.facts import CalibrationFacts
from quant_pipeline.findings import Outcome
from quant_pipeline.formats import SOURCE
from quant_pipeline.models.driver import each_layer
from quant_pipeline.models.finite import refuse_unusable_weights
from quant_pipeline.models.images import Images
from quant_pipeline.models.streaming import StreamedModel
from quant_pipeline.recipe import Recipe

PROBE_TOKENS = 32


def calibrate(
    source: Path,
    tokens: Tensor,
    recipe: Recipe,
    out: Path,
    device: str,
    method: Method | None = None,
    images: Images | None = None,
) -> Outcome:
    """Codes for every linear in the recipe's format, and in the wider one if it has one."""
    method = method or method_for(recipe.method, recipe.scheme(recipe.format))
    plans = [recipe.plan()]
    if recipe.wider is not None:
        plans.append(recipe.plan(recipe.wider) | dict.fromkeys(recipe.pinned, SOURCE))
        # A candidate can't be fitted to neighbours that the search hasn't chosen yet.
        method = replace(method, sequential=False)
    model = StreamedModel(source, device, images=images)
    return _run(Job(model, recipe, method, plans, out), tokens)


def refit(
    source: Path,
    tokens: Tensor,
    recipe: Recipe,
    plan: dict[str, str],
    out: Path,
    device: str,
    images: Images | None = None,
) -> Outcome:
    """Codes for one mixed plan, each linear fitted to the neighbours that it really has."""
    method = method_for(recipe.method, recipe.scheme(recipe.format))
    model = StreamedModel(source, device, images=images)
    return _run(Job(model, recipe, method, [plan], out), tokens)


@torch.no_grad()
def _run(job: Job, tokens: Tensor) -> Outcome:
    count = job.model.inventory.layer_count
    job.out.mkdir(parents=True, exist_ok=True)
    if job.recipe.data_free:
        round_weights(job)
    else:
        _fit_to_text(job, tokens)
    write_description(job.out, job.recipe, job.plans[0], count)
    resume.forget(job.out)

    codes = Codes(job.out)
    layers = [codes.facts(index) for index in range(count)]
    facts: CalibrationFacts = {
        "fold_error": {name: e for layer in layers for name, e in layer["fold_error"].items()},
        "tokens": {name: count for layer in layers for name, count in layer["tokens"].items()},
    }
    if kept := sum(layer.get("kept_as_released", 0) for layer in layers):
        facts["kept_as_released"] = kept
    return Outcome(facts, check_calibration(codes, facts))


def _fit_to_text(job: Job, tokens: Tensor) -> None:
    # Hessians need all of float32, and CUDA may have been told to use less.
    torch.set_float32_matmul_precision("highest")
    model = job.model
    refuse_unusable_weights(model.outer_parameters)
    tracer, start = Tracer(model), model.embed(tokens[:1, :PROBE_TOKENS])
    fresh = [model.embed(tokens)] * (1 + job.method.sequential)
    first, (*paths, probes) = resume.load(job.out, [*fresh, start])
    del fresh
    for layer in each_layer(model, "Calibrating", part=slice(first, None)):
        hidden = paths[0].batches[0].hidden[:1, :PROBE_TOKENS].to(model.device, torch.float32)
        probe = replace(probes.batches[0], hidden=hidden)
        refuse_unusable_weights({name: layer.tensor(name) for name in layer.views})
        paths = calibrate_layer(job, layer, tracer.wiring(layer, probe), paths, probe)
        # The probe needs what each layer hands on to the next.
        probes = layer.run(probes) if probe.carries else probes
        resume.save(job.out, layer.index + 1, [*paths, probes])
    if job.recipe.head:
        calibrate_head(job, job.recipe.scheme(job.recipe.head), paths[-1])
