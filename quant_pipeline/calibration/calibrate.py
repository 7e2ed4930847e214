"""Calibrate a model from its first layer to its last, with one decoder layer in memory."""

from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from quant_pipeline.calibration.checks import check_calibration
from quant_pipeline.calibration.codes import (
    Codes,
    layer_file,
    write_description,
    write_head,
    write_layer,
)
from quant_pipeline.calibration.data_free import quantize_data_free
from quant_pipeline.calibration.folding.tracing import Tracer
from quant_pipeline.calibration.head import calibrate_head
from quant_pipeline.calibration.job import Job
from quant_pipeline.calibration.methods import Method, method_for
from quant_pipeline.calibration.one_layer import calibrate_layer
from quant_pipeline.calibration.passes.output_fisher import output_gradients
from quant_pipeline.calibration.passes.streams import Streams
from quant_pipeline.runtime.driver import each_layer
from quant_pipeline.runtime.finite import refuse_unusable_weights
from quant_pipeline.runtime.images import Images
from quant_pipeline.runtime.ranks import ranks
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema.facts import CalibrationFacts
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.schema.spec import QuantSpec


def calibrate(
    source: Path,
    tokens: Tensor,
    spec: QuantSpec,
    out: Path,
    device: str,
    method: Method | None = None,
    images: Images | None = None,
) -> Outcome:
    """Write codes for every linear layer to `out`, and check them.

    If the spec has a higher-precision candidate for the search, codes are written in both formats.
    """
    model = StreamedModel(source, device, images=images)
    return _run(Job.for_spec(model, spec, out, method), tokens)


def refit(
    source: Path,
    tokens: Tensor,
    spec: QuantSpec,
    plan: dict[str, str],
    out: Path,
    device: str,
    images: Images | None = None,
) -> Outcome:
    """Calibrate again for one mixed plan, fitting each linear layer in its final context."""
    method = method_for(spec.method, spec.scheme(spec.format), spec.fold)
    model = StreamedModel(source, device, images=images)
    return _run(Job(model, spec, method, [plan], out), tokens)


@torch.no_grad()
def _run(job: Job, tokens: Tensor) -> Outcome:
    job.out.mkdir(parents=True, exist_ok=True)
    if ranks().is_first:
        write_description(job.out, job.spec, job.plans[0], job.model.inventory.layer_count)
    if job.spec.data_free:
        quantize_data_free(job)
    else:
        _calibrate_on_data(job, tokens)
    ranks().wait()
    outcome = _outcome(Codes(job.out, device=job.model.device)) if ranks().is_first else Outcome()
    return ranks().gather(outcome)[0]


def _outcome(codes: Codes) -> Outcome:
    layers = [codes.facts(index) for index in range(codes.layer_count)]
    facts: CalibrationFacts = {
        "fold_error": {name: e for layer in layers for name, e in layer["fold_error"].items()},
        "tokens": {name: n for layer in layers for name, n in layer["tokens"].items()},
    }
    if kept := sum(layer.get("kept_as_released", 0) for layer in layers):
        facts["kept_as_released"] = kept
    return Outcome(facts, check_calibration(codes, facts))


def _calibrate_on_data(job: Job, tokens: Tensor) -> None:
    # Hessians need full float32 precision, and TF32 may have been enabled.
    torch.set_float32_matmul_precision("highest")
    model = job.model
    refuse_unusable_weights(model.outer_parameters)
    tracer = Tracer(model, with_links=bool(job.spec.fold or job.method.smoothing))
    streams = Streams.start(job, tokens)
    # An interrupted run resumes by replaying its finished layers. Saved hidden states would be many
    # times the size of the codes, and a replay is much quicker than fitting was.
    finished = ranks().gather(next(n for n in count() if not layer_file(job.out, n).exists()))[0]
    if job.method.needs_gradients and finished < model.inventory.layer_count:
        streams.gradients = output_gradients(model, tokens, finished)
    for layer in each_layer(model, "Resuming", part=slice(finished)):
        if finished < model.inventory.layer_count:
            tracer.wiring(layer, streams.probe)  # Trace each kind while its first layer is loaded.
        streams.replay(layer, Codes(job.out, device=model.device))
    for layer in each_layer(model, "Calibrating", part=slice(finished, None)):
        refuse_unusable_weights({name: layer.tensor(name) for name in layer.views})
        fitted = calibrate_layer(job, layer, tracer.wiring(layer, streams.probe), streams)
        if ranks().is_first:
            write_layer(layer_file(job.out, layer.index), fitted)
        del fitted
    if job.spec.head:
        last = streams.quantized or streams.original
        head = calibrate_head(job, job.spec.scheme(job.spec.head), last, streams.tokens)
        if ranks().is_first:
            write_head(job.out, head)
