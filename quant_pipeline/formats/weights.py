"""A quantized weight matrix, before any layout has packed it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quant_pipeline.formats import Format


@dataclass(frozen=True)
class QuantizedWeight:
    """weight = codes * block_scales * tensor_scale, with scales that both layouts hold exactly."""

    format: Format
    # [N, K] float8_e4m3fn, which holds every E4M3, E2M1 and int4 value.
    codes: Tensor
    # [N, K / block] float32.
    block_scales: Tensor | None
    # Float32 scalars. Both are powers of two, so their reciprocals are exact as well.
    tensor_scale: Tensor | None
    input_scale: Tensor | None

    def dequantize(self) -> Tensor:
        weight = self.codes.to(torch.float32)
        if self.block_scales is not None:
            blocks = weight.unflatten(-1, (self.block_scales.shape[-1], -1))
            weight = (blocks * self.block_scales[..., None]).flatten(-2)
        return weight if self.tensor_scale is None else weight * self.tensor_scale
