"""A quantized weight matrix, before any layout has packed it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from quant_pipeline.formats import Format, e4m3
from quant_pipeline.formats.rounding import scale_blocks_


@dataclass(frozen=True)
class QuantizedWeight:
    """weight = codes * block_scales * tensor_scale, with scales that both layouts hold exactly."""

    # The other fields' names are keys in stored codes, so they can't change.
    format: Format
    # [N, K] float8_e4m3fn, which holds every E4M3, E2M1 and int4 value.
    codes: Tensor
    # Float32, one for each block.
    block_scales: Tensor | None
    # Float32 scalars. Calibration chooses powers of two, so their reciprocals are exact as well.
    tensor_scale: Tensor | None
    input_scale: Tensor | None

    def moved(self, move: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """Apply `move` to the codes and block scales.

        The scalars stay on the host, because torch accepts CPU scalars in operations on any device.
        """
        scales = None if self.block_scales is None else move(self.block_scales)
        return replace(self, codes=move(self.codes), block_scales=scales)

    def dequantize(self) -> Tensor:
        weight = scale_blocks_(e4m3.decode(self.codes), self.block_scales)
        return weight if self.tensor_scale is None else weight.mul_(self.tensor_scale)
