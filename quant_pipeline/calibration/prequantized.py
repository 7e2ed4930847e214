"""Reuse a pre-quantized source's codes where the format holds them exactly. Fitting would add
error.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from quant_pipeline.devices.copies import to_host
from quant_pipeline.formats import Format, e4m3
from quant_pipeline.formats.rounding import (
    ceil_power_of_two,
    in_blocks,
    storable_scales,
    with_whole_blocks,
)
from quant_pipeline.formats.scheme import Quantizer
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.decoding import PrequantizedWeight, element_of
from quant_pipeline.models.inventory import Linear
from quant_pipeline.runtime.streaming import StreamedModel

# This is E4M3's largest power of two, and 2**17 times its smallest.
TOP_OCTAVE = 2.0**8


def prequantized_codes(
    model: StreamedModel, linears: Iterable[Linear], formats: Mapping[str, Format]
) -> dict[str, QuantizedWeight]:
    """Return the reusable codes, without input scales. A fused matrix is reused whole or not at
    all.
    """
    fused = defaultdict(list)
    for linear in linears:
        format, info = formats.get(linear.name), model.headers.get(linear.source)
        if format and element_of(info) is format.weights.element:
            fused[linear.fused, format].append(linear)
    kept: dict[str, QuantizedWeight] = {}
    for (_, format), group in fused.items():
        stored = [weight for weight in map(model.prequantized, group) if weight and weight.element]
        if len(stored) == len(group) and (weights := recast(stored, format)):
            kept |= zip(
                (linear.name for linear in group),
                (_on_host(weight.packed()) for weight in weights),
                strict=True,
            )
    return kept


def _on_host(weight: QuantizedWeight) -> QuantizedWeight:
    scale = weight.tensor_scale
    return replace(weight.moved(to_host), tensor_scale=scale if scale is None else scale.cpu())


def recast(stored: list[PrequantizedWeight], format: Format) -> list[QuantizedWeight] | None:
    """Express the same values exactly in `format`, or return None if that is impossible.

    For example, NVFP4 can usually hold MXFP4's values.
    """
    quantizer = format.weights
    scales = [grid for part in stored if (grid := _on_grid(part, quantizer)) is not None]
    if len(scales) < len(stored) or len({part.whole.item() for part in stored}) > 1:
        return None
    global_scale = stored[0].whole
    if quantizer.scale_type is None:
        if len({part.item() for part in scales}) > 1:
            return None
        global_scale = global_scale * scales[0].reshape(())
        return [
            QuantizedWeight(format, e4m3.encode(part.codes), None, global_scale, None)
            for part in stored
        ]
    if not all(_is_storable(part, quantizer) for part in scales):
        # An all-zero block may have any scale, so such blocks are ignored.
        used = [_in_use(part.codes, quantizer) for part in stored]
        pairs = list(zip(scales, used, strict=True))
        largest = torch.stack([(grid * mask).max() for grid, mask in pairs]).max()
        shift = ceil_power_of_two(largest / TOP_OCTAVE) if quantizer.global_scale else 1.0
        scales, global_scale = (
            [torch.where(mask, grid / shift, 1) for grid, mask in pairs],
            global_scale * shift,
        )
    if not all(_is_storable(part, quantizer) for part in scales) or not global_scale > 0:
        return None
    if global_scale != 1 and not quantizer.global_scale:
        return None
    tensor_scale = global_scale if quantizer.global_scale else None
    return [
        QuantizedWeight(format, e4m3.encode(part.codes), grid, tensor_scale, None)
        for part, grid in zip(stored, scales, strict=True)
    ]


def _on_grid(stored: PrequantizedWeight, quantizer: Quantizer) -> Tensor | None:
    """Return a scale for each of the quantizer's blocks, or None if one spans two source blocks."""
    scales, grid = stored.scales, quantizer.scale_grid(*stored.codes.shape)
    for axis, size in enumerate(stored.codes.shape):
        block = quantizer.block[axis] or size
        if stored.block[axis] % block and stored.block[axis] < size:
            return None
        scales = scales.repeat_interleave(math.ceil(stored.block[axis] / block), axis)
    return scales[: grid[0], : grid[1]].contiguous()


def _in_use(codes: Tensor, quantizer: Quantizer) -> Tensor:
    blocks = in_blocks(with_whole_blocks(codes, quantizer), quantizer.scale_grid(*codes.shape))
    return blocks.ne(0).any(-1).any(-2)


def _is_storable(scales: Tensor, quantizer: Quantizer) -> bool:
    # Both layouts also accept float32 scales for FP8 weights.
    if quantizer.scale_type == "half" and quantizer.element.bits == 8:
        return bool((scales > 0).all())
    return torch.equal(storable_scales(scales, quantizer), scales)
