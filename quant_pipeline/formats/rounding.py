"""Rounding to a format's grid, and the scales that come from ranges alone."""

import torch
from torch import Tensor

from quant_pipeline.formats.format import E4M3, Element, Format

EXPONENT_BITS = 0x7F800000
# Keeps the scale of an all-zero block positive, in every type that a scale is stored in.
SMALLEST_SCALE = {"e4m3": 2.0**-9, "e8m0": 2.0**-100, "half": 2.0**-17}


def floor_power_of_two(x: Tensor) -> Tensor:
    """The power of two at or below the magnitude of a float32."""
    return (x.view(torch.int32) & EXPONENT_BITS).view(torch.float32)


def ceil_power_of_two(x: Tensor) -> Tensor:
    below = floor_power_of_two(x)
    return torch.where(below < x, 2 * below, below)


def round_to_grid(x: Tensor, element: Element) -> Tensor:
    """The nearest point of the grid to each float32, ties to even."""
    x = x.clamp(element.lowest, element.highest)
    if element.min_normal > element.highest:
        return x.round_()
    step = floor_power_of_two(x).clamp_(min=element.min_normal).mul_(2.0**-element.mantissa)
    return x.div_(step).round_().mul_(step)


def storable_scales(scales: Tensor, format: Format) -> Tensor:
    """The nearest block scales that the format stores. Powers of two are rounded up."""
    assert format.block_scale is not None
    scales = scales.clamp(min=SMALLEST_SCALE[format.block_scale])
    if format.block_scale == "e4m3":
        return round_to_grid(scales, E4M3)
    if format.block_scale == "e8m0":
        return ceil_power_of_two(scales)
    return scales.to(torch.bfloat16).float()


def range_scales(amax: Tensor, format: Format) -> Tensor:
    """Block scales for blocks with these largest magnitudes, as compressed-tensors picks them."""
    if format.block_scale == "e8m0":
        # The exponent goes up once the peak passes 1.75 times a power of two.
        top_octave = 2.0 ** (int(format.element.highest).bit_length() - 1)
        rounded = (amax.view(torch.int32) + (1 << 21)).view(torch.float32)
        return storable_scales(floor_power_of_two(rounded) / top_octave, format)
    return storable_scales(amax / ((format.element.highest - format.element.lowest) / 2), format)


def tensor_scale(amax: Tensor, format: Format) -> Tensor:
    """The power of two that brings a whole tensor within the format's reach."""
    reach = format.element.highest * (E4M3.highest if format.block else 1)
    return ceil_power_of_two(torch.where(amax > 0, amax.float() / reach, 1.0))


def round_blocks(x: Tensor, format: Format) -> Tensor:
    """Nearest rounding along the last axis, each block scaled by its own range."""
    if format.block is None:
        return round_to_grid(x, format.element)
    blocks = x.unflatten(-1, (-1, format.block))
    scales = range_scales(blocks.abs().amax(-1, keepdim=True), format)
    return round_to_grid(blocks / scales, format.element).mul_(scales).flatten(-2)


def round_activations(x: Tensor, format: Format, input_scale: Tensor | None) -> Tensor:
    """What a linear layer in this format multiplies by, when it is given `x`."""
    if format.activations is None:
        return x
    if input_scale is None:
        return round_blocks(x.detach().float(), format).to(x.dtype)
    scaled = x.detach().float() / input_scale
    return round_blocks(scaled, format).mul_(input_scale).to(x.dtype)
