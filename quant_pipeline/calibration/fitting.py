"""Quantizing linears that share an input as one matrix, and equal-sized experts as one batch."""

import logging

import torch
from torch import Tensor

from quant_pipeline.calibration.gptq import damped, gptq
from quant_pipeline.calibration.methods import Method
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import Format, e4m3
from quant_pipeline.formats.rounding import round_to_nearest, static_input_scale
from quant_pipeline.formats.scheme import Quantizer
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.inventory import Linear
from quant_pipeline.models.rtn import global_scales

# Shares of the diagonal to add to a Hessian that rounding has left without a Cholesky factor.
EXTRA_DAMPING = (0.0, 0.1, 1.0)

logger = logging.getLogger(__name__)


def fit(
    groups: list[list[Linear]],
    weight: Tensor,
    hessian: Tensor | None,
    input_amax: Tensor | None,
    format: Format,
    method: Method,
) -> dict[str, QuantizedWeight]:
    """`weight[i]` holds the rows of all of `groups[i]`, whose inputs have `hessian[i]`."""
    quantizer, rows = format.weights, [linear.rows for linear in groups[0]]
    whole = global_scales(groups[0], weight.split(rows, 1), quantizer)
    if whole:
        weight = torch.cat([p / s for p, s in zip(weight.split(rows, 1), whole, strict=True)], 1)
    if hessian is None or not method.compensate:
        codes, scales = _nearest(weight, quantizer)
    else:
        codes, scales = _gptq_until_factored(groups, weight, hessian, quantizer, method)
        codes = e4m3.encode(codes)
    scale_rows = [quantizer.scale_grid(count, 1)[0] for count in rows]
    input_scale = static_input_scale(input_amax, format.calibrated_inputs)
    return {
        linear.name: QuantizedWeight(
            format,
            codes[i].split(rows)[j],
            None if scales is None else scales[i].split(scale_rows)[j],
            whole[j][i, 0, 0] if whole else None,
            input_scale,
        )
        for i, group in enumerate(groups)
        for j, linear in enumerate(group)
    }


def _nearest(weight: Tensor, quantizer: Quantizer) -> tuple[Tensor, Tensor | None]:
    """A CPU takes a few rows at a time, which stay in its cache from the first step to the last."""
    block = quantizer.block[0] or 1
    rows = block * max(1, e4m3.CPU_CHUNK // (block * weight[:, 0].numel()))
    codes, scales = [], []
    for piece in weight.split(rows, 1) if weight.is_cpu else [weight]:
        values, own = round_to_nearest(piece.float(), quantizer)
        codes.append(e4m3.encode(values))
        scales += [] if own is None else [own]
    return torch.cat(codes, 1), torch.cat(scales, 1) if scales else None


def _gptq_until_factored(
    groups: list[list[Linear]],
    weight: Tensor,
    hessian: Tensor,
    quantizer: Quantizer,
    method: Method,
) -> tuple[Tensor, Tensor | None]:
    for share in EXTRA_DAMPING:
        codes, scales = gptq(
            weight, damped(hessian, share) if share else hessian, quantizer, method
        )
        if not (failed := codes[:, 0, 0].isnan()).any():
            return codes, scales
        name = groups[int(failed.int().argmax())][0].name
        logger.warning("The Hessian of %s could not be factored, and needs more damping.", name)
    raise Refusal(
        f"The Hessian of {name} has no Cholesky factor, however it is damped.",
        "Use --method rtn, which needs none.",
    )
