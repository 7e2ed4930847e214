"""Calibrate the MTP layer's block as one more decoder layer. It is never folded or rotated."""

from dataclasses import replace

from quant_pipeline.calibration.codes import FittedLayer
from quant_pipeline.calibration.data_free import quantize_matrices
from quant_pipeline.calibration.folding.tracing import Tracer
from quant_pipeline.calibration.job import Job
from quant_pipeline.calibration.methods import method_for
from quant_pipeline.calibration.one_layer import calibrate_layer
from quant_pipeline.calibration.passes.streams import Streams
from quant_pipeline.errors import Refusal
from quant_pipeline.models.mtp import find_mtp, mtp_path
from quant_pipeline.runtime.finite import refuse_unusable_weights
from quant_pipeline.runtime.mtp import MtpModel
from quant_pipeline.schema.spec import QuantSpec


def refuse_other_shapes(job: Job) -> None:
    """Refuse a block that only has its template's names, before the decoder is calibrated."""
    model, _ = _job_for_mtp(job)
    for linear in model.inventory.linears.values():
        info = model.headers.get(linear.weight)
        if info and info.shape != (linear.rows, linear.columns):
            raise Refusal(
                f"{model.layout.in_block(linear.name)} has other dimensions than {linear.name}, "
                "so the MTP layer can't be quantized.",
                "Leave out --layer mtp. For a pre-quantized source, add --dequantize.",
            )


def calibrate_mtp(job: Job, tracer: Tracer, streams: Streams) -> FittedLayer:
    """Fit the block to the hidden states that leave the last layer, which are overwritten."""
    model, own = _job_for_mtp(job)
    join = model.joiner({})
    for states in filter(None, (streams.original, streams.quantized)):
        for index, batch in enumerate(states):
            states.overwrite(index, join(batch))
    streams.probe = join(streams.probe)
    with model.layer(model.layout.index) as block:
        refuse_unusable_weights(block.own_tensors())
        fitted = calibrate_layer(own, block, tracer.wiring(block, streams.probe), streams)
    return _under_own_names(model, fitted)


def quantize_mtp(job: Job) -> FittedLayer:
    """Quantize the block by RTN, without running the model."""
    model, own = _job_for_mtp(job)
    linears = [model.inventory.linears[name] for name in own.spec.linears]
    return _under_own_names(model, quantize_matrices(own, linears))


def _job_for_mtp(job: Job) -> tuple[MtpModel, Job]:
    layout, formats = find_mtp(job.model.inventory), job.spec.mtp
    assert layout
    model = MtpModel(job.model, layout)
    model.reserve = job.model.reserve
    plan = {n: formats[path] for n in model.inventory.linears if (path := mtp_path(n)) in formats}
    # `max` needs the gradients of the model's own loss, which the MTP layer has no part in.
    name = "best" if job.spec.method == "max" else job.spec.method
    base = next(iter(plan.values()))
    spec = QuantSpec(base, name, tuple(plan), int4_group=job.spec.int4_group, pinned=plan)
    method = method_for(name, spec.scheme(base), fold=False)
    method = replace(method, sequential=method.sequential and job.method.sequential)
    return model, Job(model, spec, method, [plan], job.out)


def _under_own_names(model: MtpModel, fitted: FittedLayer) -> FittedLayer:
    weights = {model.layout.in_block(n): one[n] for one in fitted.candidates for n in one}
    return FittedLayer([weights], {}, {}, {}, {})
