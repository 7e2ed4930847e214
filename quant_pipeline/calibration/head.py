"""Calibrating the output head, once the hidden states have passed the last layer."""

import torch
from torch import Tensor

from quant_pipeline.calibration.codes import write_head
from quant_pipeline.calibration.fitting import fit
from quant_pipeline.calibration.gptq import accumulate_hessian, damped, symmetric
from quant_pipeline.calibration.job import Job
from quant_pipeline.formats import Format
from quant_pipeline.models.layer import HiddenStates


def calibrate_head(job: Job, format: Format, states: HiddenStates) -> None:
    """Nothing is folded into it, and no rotation reaches it."""
    model, method, head = job.model, job.method_for(format), job.model.inventory.head
    upper = torch.zeros(head.columns, head.columns, device=model.device)
    peaks: list[Tensor] = []
    tokens = 0
    for batch in states:
        x = model.head_inputs(batch).float().flatten(0, -2)
        peaks.append(x.abs().amax())
        tokens += len(x)
        if method.compensate:
            accumulate_hessian(upper, x)
    amax = torch.stack(peaks).max()
    hessian = damped(symmetric(upper), method.damping * head.columns / tokens)
    weight = model.weight(head).float()
    write_head(job.out, fit([[head]], weight[None], hessian[None], amax, format, method)[head.name])
