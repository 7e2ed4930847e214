"""A source's own codes, where the format holds them exactly. Fitting could only add error."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from quant_pipeline.devices.copies import to_host
from quant_pipeline.formats import Format, e4m3
from quant_pipeline.formats.rounding import ceil_power_of_two, in_blocks, storable_scales
from quant_pipeline.formats.scheme import Quantizer
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.decoding import PrequantizedWeight, element_of
from quant_pipeline.models.inventory import Linear
from quant_pipeline.runtime.streaming import StreamedModel

# E4M3's largest power of two. Its smallest is 17 octaves below.
TOP_OCTAVE = 2.0**8


def released_codes(
    model: StreamedModel, linears: Iterable[Linear], formats: Mapping[str, Format]
) -> dict[str, QuantizedWeight]:
    """With no input scales yet. A fused matrix is kept whole or not at all."""
    fused = defaultdict(list)
    for linear in linears:
        format, info = formats.get(linear.name), model.headers.get(linear.source)
        if format and element_of(info) is format.weights.element:
            fused[linear.fused, format].append(linear)
    kept: dict[str, QuantizedWeight] = {}
    for (_, format), group in fused.items():
        released = [one for one in map(model.released, group) if one and one.element]
        if len(released) == len(group) and (weights := recast(released, format)):
            kept |= zip(
                (linear.name for linear in group),
                (one.moved(to_host) for one in weights),
                strict=True,
            )
    return kept


def recast(released: list[PrequantizedWeight], format: Format) -> list[QuantizedWeight] | None:
    """The same values in this format, as NVFP4 holds MXFP4's, or None if it can't hold them."""
    quantizer = format.weights
    scales = [grid for one in released if (grid := _on_grid(one, quantizer)) is not None]
    if len(scales) < len(released) or len({one.whole.item() for one in released}) > 1:
        return None
    whole = released[0].whole
    if quantizer.scale_type is None:
        if len({one.item() for one in scales}) > 1:
            return None
        whole = whole * scales[0].reshape(())
        return [QuantizedWeight(format, e4m3.encode(r.codes), None, whole, None) for r in released]
    if not all(_is_storable(one, quantizer) for one in scales):
        # The scale of a block of zeros may be anything, and says nothing.
        used = [_in_use(one.codes, grid) for one, grid in zip(released, scales, strict=True)]
        pairs = list(zip(scales, used, strict=True))
        largest = torch.stack([(grid * mask).max() for grid, mask in pairs]).max()
        shift = ceil_power_of_two(largest / TOP_OCTAVE) if quantizer.global_scale else 1.0
        scales, whole = [torch.where(mask, grid / shift, 1) for grid, mask in pairs], whole * shift
    if not all(_is_storable(one, quantizer) for one in scales) or not whole > 0:
        return None
    if whole != 1 and not quantizer.global_scale:
        return None
    tensor_scale = whole if quantizer.global_scale else None
    return [
        QuantizedWeight(format, e4m3.encode(one.codes), grid, tensor_scale, None)
        for one, grid in zip(released, scales, strict=True)
    ]


def _on_grid(released: PrequantizedWeight, quantizer: Quantizer) -> Tensor | None:
    """A scale for each of the quantizer's blocks, if none of those straddles two released ones."""
    scales, grid = released.scales, quantizer.scale_grid(*released.codes.shape)
    for axis, size in enumerate(released.codes.shape):
        block = quantizer.block[axis] or size
        if released.block[axis] % block:
            return None
        scales = scales.repeat_interleave(released.block[axis] // block, axis)
    return scales[: grid[0], : grid[1]].contiguous()


def _in_use(codes: Tensor, scales: Tensor) -> Tensor:
    return in_blocks(codes, scales.shape).ne(0).any(-1).any(-2)


def _is_storable(scales: Tensor, quantizer: Quantizer) -> bool:
    # Both layouts take FP8's scales in float32 too.
    if quantizer.scale_type == "half" and quantizer.element.bits == 8:
        return bool((scales > 0).all())
    return torch.equal(storable_scales(scales, quantizer), scales)
