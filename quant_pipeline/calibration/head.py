"""Calibrate the output head on the hidden states that leave the last decoder layer."""

import torch
from torch import Tensor

from quant_pipeline.calibration.job import Job
from quant_pipeline.calibration.passes.observer import weighted
from quant_pipeline.calibration.solvers.fitting import fit
from quant_pipeline.calibration.solvers.gptq import accumulate_hessian, damped, symmetric_
from quant_pipeline.formats import Format
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.runtime.layer import HiddenStates
from quant_pipeline.runtime.ranks import ranks


def calibrate_head(job: Job, format: Format, states: HiddenStates, tokens: int) -> QuantizedWeight:
    """Quantize the output head. It is never folded or rotated."""
    model, method, head = job.model, job.method_for(format), job.model.inventory.head
    upper = torch.zeros(head.columns, head.columns, device=model.device)
    amax = upper.new_zeros(())

    def observe(x: Tensor) -> None:
        torch.maximum(amax, x.abs().amax(), out=amax)
        if method.compensate:
            accumulate_hessian(upper, weighted(x, None))

    for batch in states:
        observe(model.head_inputs(batch))
    amax = torch.stack(ranks().gather(amax)).max()
    hessian = damped(symmetric_(ranks().sum_(upper)), method.damping * head.columns / tokens)
    weight = model.weight(head)
    return fit([[head]], weight[None], hessian[None], amax, format, method)[head.name]
