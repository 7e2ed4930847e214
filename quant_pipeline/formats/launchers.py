"""Launch the Triton kernels that replace the functions of the same names in `rounding.py`."""

import math

import torch
from torch import Tensor

from quant_pipeline.formats.fused import Launch, launch
from quant_pipeline.formats.scheme import INT4, SMALLEST_SCALE, Element, Quantizer

KERNELS = "quant_pipeline.formats.triton_kernels"
# The number of values that a program holds at a time.
TILE = 1024
# The instructions that one value takes to be divided exactly, or rounded to a grid.
DIVIDING, ROUNDING = 10, 8


def grid_of(element: Element) -> tuple[float, ...]:
    return element.lowest, element.highest, element.min_normal, 2.0**-element.mantissa


def scale_rule(quantizer: Quantizer) -> tuple[float, float]:
    """Return what `range_scales` divides an amax by, and the smallest scale that can be stored."""
    element = quantizer.element
    is_e8m0 = quantizer.scale_type == "e8m0"
    divisor = element.top_octave if is_e8m0 else element.half_range
    return divisor, SMALLEST_SCALE[quantizer.scale_type or "float32"]


def power_of_two(size: int) -> int:
    """Round a size up to a power of two, as the axes of Triton's tensors must be."""
    return 1 << (size - 1).bit_length()


def tile_of(size: int) -> tuple[int, int]:
    """Return how many blocks of `size` values a program takes, and how many values at a time."""
    width = min(power_of_two(size), TILE)
    return TILE // width, width


def scales_each_row(x: Tensor, quantizer: Quantizer, scale: Tensor | None = None) -> bool:
    """Whether the kernel covers this call. It takes no scale that spans or couples blocks."""
    is_by_row = quantizer.scale_type is None or quantizer.block[0] == 1
    is_special = quantizer.by_reciprocal or quantizer.scales_in_fp8 or x.requires_grad
    return is_by_row and not is_special and x.numel() > 0


def fake_quantize(x: Tensor, quantizer: Quantizer, scale: Tensor | None = None) -> Tensor:
    x = x.contiguous()
    size = x.unflatten(-1, (quantizer.scale_grid(1, x.shape[-1])[1], -1)).shape[-1]
    count, (blocks, width), out = x.numel() // size, tile_of(size), torch.empty_like(x)
    scale = _on_device(scale, x)
    instructions = x.numel() * (2 * DIVIDING + ROUNDING + 10)
    launch(
        Launch(f"{KERNELS}:fake_quantize_kernel", (math.ceil(count / blocks),), instructions),
        *(x, out, scale, count, size, count // scale.numel()),
        *(grid_of(quantizer.element), scale_rule(quantizer), quantizer.scale_type, blocks, width),
    )
    return out


def dequantize(
    codes: Tensor, block_scales: Tensor | None, element: Element, scale: Tensor | None = None
) -> Tensor:
    rows, columns = codes.shape[:-1].numel(), codes.shape[-1] * (1 + (codes.dtype == torch.uint8))
    out = codes.new_empty(*codes.shape[:-1], columns, dtype=torch.float32)
    scales = out.new_ones(1, 1) if block_scales is None else block_scales
    down, across = rows // scales.shape[:-1].numel(), columns // scales.shape[-1]
    scale = _on_device(scale, out)
    launch(
        Launch(f"{KERNELS}:dequantize_kernel", (rows, math.ceil(columns / TILE)), 40 * out.numel()),
        *(_as_bytes(codes), _as_bytes(scales), scale, out),
        *(columns, down, across, rows // scale.numel(), element == INT4, TILE),
    )
    return out


def _as_bytes(tensor: Tensor) -> Tensor:
    """View E4M3 as int8, because Triton has no such type on GPUs before sm_89."""
    return (tensor.view(torch.int8) if tensor.dtype == torch.float8_e4m3fn else tensor).contiguous()


def _on_device(scale: Tensor | None, x: Tensor) -> Tensor:
    """Return float32 global scales, of which each covers an equal run of the rows of `x`."""
    if scale is None or scale.device != x.device:
        # Copying a scalar from the host would wait for the GPU, and filling one doesn't.
        return x.new_full((1,), 1.0 if scale is None else scale.item(), dtype=torch.float32)
    return scale.float().contiguous()
