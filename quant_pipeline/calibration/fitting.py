"""Quantizing linears that share an input as one matrix, and equal-sized experts as one batch."""

import torch
from torch import Tensor

from quant_pipeline.calibration.gptq import gptq
from quant_pipeline.calibration.methods import Method
from quant_pipeline.formats import Format
from quant_pipeline.formats.rounding import round_to_nearest, static_input_scale
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.inventory import Linear
from quant_pipeline.models.rtn import global_scales


def fit(
    groups: list[list[Linear]],
    weight: Tensor,
    hessian: Tensor | None,
    input_amax: Tensor,
    format: Format,
    method: Method,
) -> dict[str, QuantizedWeight]:
    """`weight[i]` holds the rows of all of `groups[i]`, whose inputs have `hessian[i]`."""
    quantizer, rows = format.weights, [linear.rows for linear in groups[0]]
    whole = global_scales(groups[0], weight.split(rows, 1), quantizer)
    if whole:
        weight = torch.cat([p / s for p, s in zip(weight.split(rows, 1), whole, strict=True)], 1)
    if hessian is None or not method.compensate:
        codes, scales = round_to_nearest(weight, quantizer)
    else:
        codes, scales = gptq(weight, hessian, quantizer, method)
    codes = codes.to(torch.float8_e4m3fn, memory_format=torch.contiguous_format)
    scale_rows = [quantizer.scale_grid(count, 1)[0] for count in rows]
    return {
        linear.name: QuantizedWeight(
            format,
            codes[i].split(rows)[j],
            None if scales is None else scales[i].split(scale_rows)[j],
            whole[j][i, 0, 0] if whole else None,
            static_input_scale(input_amax, format.calibrated_inputs),
        )
        for i, group in enumerate(groups)
        for j, linear in enumerate(group)
    }
