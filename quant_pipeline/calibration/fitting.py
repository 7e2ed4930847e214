"""Quantizing linears that share an input as one matrix, and equal-sized experts as one batch."""

import torch
from torch import Tensor

from quant_pipeline.calibration.gptq import solve
from quant_pipeline.calibration.methods import Method
from quant_pipeline.formats import FORMATS, Format
from quant_pipeline.formats.rounding import tensor_scale
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.inventory import Linear

# Static scales leave room for text that is louder than any in the calibration set. In a float
# format this costs range at the bottom, not precision.
HEADROOM = 1.5


def input_scale(peak: Tensor, format: Format) -> Tensor | None:
    if format.has_input_scale:
        return tensor_scale(peak * HEADROOM, format)
    # ModelOpt's layout pairs mxfp4 weights with static FP8 activations. MX rounding itself is
    # blind to a power of two.
    return input_scale(peak, FORMATS["fp8"]) if format.name == "mxfp4" else None


def fit(
    groups: list[list[Linear]],
    weight: Tensor,
    hessian: Tensor | None,
    input_peak: Tensor,
    format: Format,
    method: Method,
) -> dict[str, QuantizedWeight]:
    """`weight[i]` holds the rows of all of `groups[i]`, whose inputs have `hessian[i]`."""
    rows = [linear.rows for linear in groups[0]]
    row_scales = _tensor_scales(groups[0], weight, format)
    codes, scales = solve(weight / row_scales, hessian, format, method)
    codes = codes.to(torch.float8_e4m3fn, memory_format=torch.contiguous_format)
    return {
        linear.name: QuantizedWeight(
            format,
            codes[i].split(rows)[j],
            None if scales is None else scales[i].split(rows)[j],
            row_scales[i].split(rows)[j][0, 0] if format.has_tensor_scale else None,
            input_scale(input_peak, format),
        )
        for i, group in enumerate(groups)
        for j, linear in enumerate(group)
    }


def _tensor_scales(linears: list[Linear], weight: Tensor, format: Format) -> Tensor:
    """[batch, row, 1]. Projections that an engine fuses get the same scale."""
    if not format.has_tensor_scale:
        return torch.ones_like(weight[..., :1])
    parts = weight.split([linear.rows for linear in linears], dim=1)
    peaks: dict[str, Tensor] = {}
    for linear, part in zip(linears, parts, strict=True):
        peak = part.abs().amax((1, 2), keepdim=True)
        peaks[linear.fused] = torch.maximum(peaks.get(linear.fused, peak), peak)
    scales = [tensor_scale(peaks[one.fused], format).expand(-1, one.rows, 1) for one in linears]
    return torch.cat(scales, dim=1)
