"""A quantized weight matrix, or a stack of them, before it is written in any layout."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from quant_pipeline.formats import Format, e4m3
from quant_pipeline.formats.packing import code_values, pack_codes, pack_scales, scale_values
from quant_pipeline.formats.rounding import dequantize


@dataclass(frozen=True)
class QuantizedWeight:
    """weight = codes * block_scales * tensor_scale, with scales that both layouts hold exactly.

    In a stack, every tensor has one more axis in front.
    """

    # The other fields' names are keys in stored codes, so they can't change.
    format: Format
    # [N, K] float8_e4m3fn, which holds every E4M3, E2M1 and int4 value, or packed [N, K / 2] uint8.
    codes: Tensor
    # One for each block, in float32 or packed.
    block_scales: Tensor | None
    # Float32 scalars. Calibration chooses powers of two, so their reciprocals are exact as well.
    tensor_scale: Tensor | None
    input_scale: Tensor | None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dequantized weight."""
        *rows, columns = self.codes.shape
        return *rows, columns if self.codes.is_floating_point() else 2 * columns

    def moved(self, move: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """Apply `move` to the codes and block scales.

        The scalars stay on the host, because torch accepts CPU scalars in operations on any device.
        """
        scales = None if self.block_scales is None else move(self.block_scales)
        return replace(self, codes=move(self.codes), block_scales=scales)

    def packed(self) -> "QuantizedWeight":
        quantizer, scales = self.format.weights, self.block_scales
        scales = None if scales is None else pack_scales(scales, quantizer)
        return replace(self, codes=pack_codes(self.codes, quantizer.element), block_scales=scales)

    def unpacked(self) -> "QuantizedWeight":
        codes = self.codes if self.codes.is_floating_point() else e4m3.encode(self.code_values())
        return replace(self, codes=codes, block_scales=self.scale_values())

    def code_values(self) -> Tensor:
        return code_values(self.codes, self.format.weights.element)

    def scale_values(self) -> Tensor | None:
        return None if self.block_scales is None else scale_values(self.block_scales)

    def dequantize(self) -> Tensor:
        scale = self.tensor_scale
        if scale is not None and scale.ndim:
            scale = scale.to(self.codes.device, non_blocking=True)[:, None, None]
        scales, rows, down = self.block_scales, self.shape[-2], self.format.weights.block[0] or 1
        if scales is not None and rows % down:  # The last block is partial.
            scales = scales.repeat_interleave(down, -2)[..., :rows, :]
        return dequantize(self.codes, scales, self.format.weights.element, scale)
