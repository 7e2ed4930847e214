"""Calibrate a model from its first layer to its last, with one decoder layer in memory."""

from functools import partial
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from quant_pipeline.calibration.baselines import Baselines
from quant_pipeline.calibration.checks import CheckedLayer, check_calibration, check_layer
from quant_pipeline.calibration.codes import (
    BASELINES_FILE,
    Codes,
    FittedLayer,
    Keep,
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
from quant_pipeline.calibration.mtp import calibrate_mtp, quantize_mtp, refuse_other_shapes
from quant_pipeline.calibration.one_layer import calibrate_layer
from quant_pipeline.calibration.passes.output_fisher import output_gradients
from quant_pipeline.calibration.passes.streams import Streams
from quant_pipeline.checkpoint.writing import write_tensors
from quant_pipeline.fs.background import Background
from quant_pipeline.runtime.driver import each_layer
from quant_pipeline.runtime.finite import is_finite, refuse_unusable_weights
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
    held_out: Tensor | None = None,
) -> Outcome:
    """Write codes for every linear layer to `out`, and check them.

    If the spec has a higher-precision candidate for the search, codes are written in both formats.
    Otherwise the plan is final, and the baselines are run on any `held_out` tokens along the way.
    """
    model = StreamedModel(source, device, images=images)
    return _run(Job.for_spec(model, spec, out, method), tokens, None if spec.wider else held_out)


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
def _run(job: Job, tokens: Tensor, held_out: Tensor | None = None) -> Outcome:
    if job.spec.mtp:
        refuse_other_shapes(job)
    job.out.mkdir(parents=True, exist_ok=True)
    if ranks().is_first:
        write_description(job.out, job.spec, job.plans[0], job.model.inventory.layer_count)
    ranks().wait()
    codes, checked = Codes(job.out), dict[int, CheckedLayer]()

    def write_and_check(index: int, fitted: FittedLayer) -> None:
        """Check the file as later steps will read it, while it is still in the page cache."""
        write_layer(layer_file(job.out, index), fitted)
        checked[index] = check_layer(codes.fitted(index))

    with Background() as writer:

        def keep(index: int, fitted: FittedLayer) -> None:
            writer.submit(partial(write_and_check, index, fitted))

        if job.spec.data_free:
            quantize_data_free(job, keep)
            if job.spec.mtp and ranks().is_first:
                keep(job.model.inventory.layer_count, quantize_mtp(job))
        else:
            _calibrate_on_data(job, tokens, held_out, keep)
    checked = {index: found for own in ranks().gather(checked) for index, found in own.items()}
    outcome = _outcome(codes, checked) if ranks().is_first else Outcome()
    return ranks().gather(outcome)[0]


def _outcome(codes: Codes, checked: dict[int, CheckedLayer]) -> Outcome:
    layers = [codes.facts(index) for index in range(codes.layer_count)]
    facts: CalibrationFacts = {
        "fold_error": {name: e for layer in layers for name, e in layer["fold_error"].items()},
        "tokens": {name: n for layer in layers for name, n in layer["tokens"].items()},
    }
    if kept := sum(layer.get("kept_as_released", 0) for layer in layers):
        facts["kept_as_released"] = kept
    return Outcome(facts, check_calibration(codes, facts, checked))


def _calibrate_on_data(job: Job, tokens: Tensor, held_out: Tensor | None, keep: Keep) -> None:
    # Hessians need full float32 precision, and TF32 may have been enabled.
    torch.set_float32_matmul_precision("highest")
    model = job.model
    refuse_unusable_weights(model.outer_parameters)
    tracer = Tracer(model, with_links=bool(job.spec.fold or job.method.smoothing))
    streams = Streams.start(job, tokens)
    baselines = None
    if held_out is not None:
        start = model.embed(held_out[ranks().share(len(held_out))])
        baselines = Baselines(start, job.spec.schemes(job.plans[0]))
        del start
    # An interrupted run resumes by replaying its finished layers. Saved hidden states would be many
    # times the size of the codes, and a replay is much quicker than fitting was.
    finished = ranks().gather(next(n for n in count() if not layer_file(job.out, n).exists()))[0]
    if job.method.needs_gradients and finished < model.inventory.layer_count:
        streams.gradients = output_gradients(model, tokens, finished)
    codes = Codes(job.out, device=model.device)
    for layer in each_layer(model, "Resuming", part=slice(finished)):
        if finished < model.inventory.layer_count:
            tracer.wiring(layer, streams.probe)  # Trace each kind while its first layer is loaded.
        if baselines:
            peaks = codes.facts(layer.index).get("input_peak", {})
            baselines.advance(layer, peaks, codes.cache_scales(layer.index))
        streams.replay(layer, codes)
    for layer in each_layer(model, "Calibrating", part=slice(finished, None)):
        finite = [name for names, stack in layer.buffers if is_finite(stack) for name in names]
        refuse_unusable_weights(layer.own_tensors().without(finite))
        fitted = calibrate_layer(job, layer, tracer.wiring(layer, streams.probe), streams)
        if ranks().is_first:
            keep(layer.index, fitted)
        if baselines:
            baselines.advance(layer, fitted.facts["input_peak"], fitted.cache_scales)
        del fitted
    if baselines:
        results = baselines.results()
        if ranks().is_first:
            write_tensors(job.out / BASELINES_FILE, results, {})
    if job.spec.head:
        last = streams.quantized or streams.original
        head = calibrate_head(job, job.spec.scheme(job.spec.head), last, streams.tokens)
        if ranks().is_first:
            write_head(job.out, head)
    if job.spec.mtp:
        fitted = calibrate_mtp(job, tracer, streams)
        if ranks().is_first:
            keep(model.inventory.layer_count, fitted)
