"""RTN (round-to-nearest) quantization, with scales computed from the largest magnitudes alone."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from quant_pipeline.formats import launchers
from quant_pipeline.formats.fused import fused
from quant_pipeline.formats.hadamard import rotate
from quant_pipeline.formats.packing import code_values, scale_values
from quant_pipeline.formats.repeats import shapes_decide_cost
from quant_pipeline.formats.scheme import E4M3, SMALLEST_SCALE, Element, Quantizer

EXPONENT_BITS = 0x7F800000
# Static input scales leave headroom for activations larger than any seen in calibration. In a
# floating-point format this costs range at the small end, but no precision.
HEADROOM = 1.5
# NVFP4's block scales have range to spare, so its input scale gets this much more. It stops at
# 1, beyond which the block scales of ordinary tokens, beside a massive activation, would underflow.
BLOCK_SCALED_HEADROOM = 16


def floor_power_of_two(x: Tensor) -> Tensor:
    """Return the largest power of two that does not exceed the magnitude of each float32."""
    return (x.view(torch.int32) & EXPONENT_BITS).view(torch.float32)


def ceil_power_of_two(x: Tensor) -> Tensor:
    below = floor_power_of_two(x)
    return torch.where(below < x, 2 * below, below)


def round_to_grid(x: Tensor, element: Element) -> Tensor:
    """Round each float32 to the nearest value of the element type, with ties to even."""
    x = x.clamp(element.lowest, element.highest)
    if element.min_normal > element.highest:
        return x.round_()
    step = floor_power_of_two(x).clamp_(min=element.min_normal).mul_(2.0**-element.mantissa)
    return x.div_(step).round_().mul_(step)


def storable_scales(scales: Tensor, quantizer: Quantizer) -> Tensor:
    """Round [..., row, block] scales to the quantizer's scale type. E8M0 scales round up."""
    assert quantizer.scale_type is not None
    scales = scales.clamp(min=SMALLEST_SCALE[quantizer.scale_type])
    if quantizer.scale_type == "e4m3":
        return round_to_grid(scales, E4M3)
    if quantizer.scale_type == "e8m0":
        return ceil_power_of_two(scales)
    if quantizer.scales_in_fp8:
        return _in_fp8_by_row(scales)
    return scales.to(torch.bfloat16).float() if quantizer.scale_type == "half" else scales


def _in_fp8_by_row(scales: Tensor) -> Tensor:
    """Round scales to values that vLLM's `convert_bf16_scales_to_fp8` preserves exactly.

    vLLM maps each row's largest scale to 448 and rounds the others to E4M3. If the row's factor
    also has four significant bits, each product fits in the eight bits of a bfloat16.
    """
    largest = scales.amax(-1, keepdim=True)
    octave = floor_power_of_two(largest / E4M3.highest)
    factor = round_to_grid(largest / E4M3.highest / octave, E4M3) * octave
    # vLLM then divides by 8, which would round any result below E4M3's normal range.
    codes = round_to_grid(scales / factor, E4M3).clamp(min=8 * E4M3.min_normal)
    return torch.where(scales == largest, E4M3.highest, codes) * factor


def range_scales(amax: Tensor, quantizer: Quantizer) -> Tensor:
    """Compute block scales from each block's largest magnitude, as compressed-tensors does."""
    element = quantizer.element
    if quantizer.scale_type == "e8m0":
        # The exponent goes up once amax passes 1.75 times a power of two.
        rounded = (amax.view(torch.int32) + (1 << 21)).view(torch.float32)
        return storable_scales(floor_power_of_two(rounded) / element.top_octave, quantizer)
    return storable_scales(_divide(amax, element.half_range, quantizer), quantizer)


def _divide(x: Tensor, scale: Tensor | float, quantizer: Quantizer) -> Tensor:
    return x * (1 / scale) if quantizer.by_reciprocal else x / scale


def reach(quantizer: Quantizer) -> float:
    """Return the largest representable value when the global scale is 1."""
    return quantizer.element.highest * (E4M3.highest if quantizer.scale_type else 1)


def global_scale(amax: Tensor, quantizer: Quantizer) -> Tensor:
    """Return the power-of-two scale that brings a whole tensor within the quantizer's range."""
    return ceil_power_of_two(torch.where(amax > 0, amax.float() / reach(quantizer), 1.0))


def static_input_scale(amax: Tensor | None, quantizer: Quantizer | None) -> Tensor | None:
    if not quantizer or amax is None:
        return None
    scale = global_scale(amax * HEADROOM, quantizer)
    if quantizer.scale_type != "e4m3":
        return scale
    return scale.maximum((BLOCK_SCALED_HEADROOM * scale).clamp(max=1))


def in_blocks(x: Tensor, grid: tuple[int, ...]) -> Tensor:
    """View [..., row, column] as [..., grid row, row in block, grid column, column in block]."""
    return x.unflatten(-1, (grid[-1], -1)).unflatten(-3, (grid[-2], -1))


def with_whole_blocks(x: Tensor, quantizer: Quantizer) -> Tensor:
    """Fill a partial last block of [..., row, column] with rows of zeros, which change no scale."""
    missing = -x.shape[-2] % (quantizer.block[0] or 1)
    return torch.nn.functional.pad(x, (0, 0, 0, missing)) if missing else x


@shapes_decide_cost
def round_to_nearest(x: Tensor, quantizer: Quantizer) -> tuple[Tensor, Tensor | None]:
    """Return RTN codes and block scales for float32 [..., row, column].

    The caller must already have divided `x` by the global scale, if there is one.
    """
    if quantizer.scale_type is None:
        return round_to_grid(x, quantizer.element), None
    blocks = in_blocks(x, quantizer.scale_grid(*x.shape[-2:]))
    scales = range_scales(blocks.abs().amax((-3, -1)), quantizer)
    codes = round_to_grid(_divide(blocks, scales[..., None, :, None], quantizer), quantizer.element)
    return codes.reshape(x.shape), scales


def scale_blocks_(codes: Tensor, scales: Tensor | None) -> Tensor:
    """Multiply each block of float32 codes by its scale, in place."""
    if scales is not None:
        in_blocks(codes, scales.shape).mul_(scales[..., None, :, None])
    return codes


@shapes_decide_cost
@fused(launchers.dequantize)
def dequantize(
    codes: Tensor, block_scales: Tensor | None, element: Element, scale: Tensor | None = None
) -> Tensor:
    """Return the float32 values of [..., row, column] codes. Codes and block scales may be packed.

    `scale` is the global scale, if there is one: a scalar, or one for each matrix.
    """
    values = code_values(codes, element)
    values = values if block_scales is None else scale_blocks_(values, scale_values(block_scales))
    return values if scale is None else values.mul_(scale)


@fused(launchers.fake_quantize, launchers.scales_each_row)
def fake_quantize(x: Tensor, quantizer: Quantizer, scale: Tensor | None = None) -> Tensor:
    """Quantize with RTN and dequantize again, computing in float32 and returning x's dtype.

    `scale` is the global scale, if there is one: a scalar, or one for each matrix or each row.
    """
    values = x.float() if scale is None else _divide(x.float(), scale, quantizer)
    if (quantizer.block[0] or 1) == 1:
        values = scale_blocks_(*round_to_nearest(values, quantizer))
    else:
        values = scale_blocks_(*round_to_nearest(with_whole_blocks(values, quantizer), quantizer))
        values = values[..., : x.shape[-2], :]
    return (values if scale is None else values.mul_(scale)).to(x.dtype)


def round_inputs(x: Tensor, quantizer: Quantizer | None, scale: Tensor | None = None) -> Tensor:
    """Fake-quantize a linear layer's activations. `scale` is the calibrated input scale."""
    if quantizer is None:
        return x
    x = x.detach()
    if not quantizer.global_scale:
        scale = None
    elif quantizer.dynamic:
        scale = x.abs().amax().float().clamp(min=1e-12) / reach(quantizer)
    elif scale is None:  # Without a calibrated scale, a per-token scale is the closest substitute.
        scale = global_scale(x.abs().amax(-1, keepdim=True), quantizer)
    return fake_quantize(x, quantizer, scale)


def input_transform(
    quantizer: Quantizer | None, scale: Tensor | None, rotation: int | None = None
) -> Callable[[Tensor], Tensor]:
    """Return a function that rotates and fake-quantizes activations.

    Equal arguments return the same object, so a layer can quantize a shared input only once.
    """
    return _input_transform(quantizer, None if scale is None else scale.item(), rotation)


@lru_cache(maxsize=256)
def _input_transform(
    quantizer: Quantizer | None, scale: float | None, rotation: int | None
) -> Callable[[Tensor], Tensor]:
    static = None if scale is None else torch.tensor(scale)
    return lambda x: round_inputs(rotate(x, rotation), quantizer, static)
