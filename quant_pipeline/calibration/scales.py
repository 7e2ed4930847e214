"""Choosing a scale for each block of weights."""

from dataclasses import replace

import torch
from torch import Tensor

from quant_pipeline.formats.rounding import in_blocks, range_scales, round_to_grid, storable_scales
from quant_pipeline.formats.scheme import Quantizer

# Multiples of the scale that just covers a block. Below 1 they clip the peak for a finer grid.
# Above 1 they put the peak where E2M1's points are closer together.
TRIALS = {
    "half": (0.76, 0.82, 0.88, 0.94, 1.0, 1.07),
    "e4m3": (0.84, 0.92, 1.0, 1.08, 1.17, 1.27, 1.38, 1.5),
    "e8m0": (0.5, 1.0, 2.0),
}
# Weights tried at a time on a CPU, so that the trials run from its cache.
CPU_CHUNK = 1 << 17


def block_scales(weight: Tensor, quantizer: Quantizer, importance: Tensor | None = None) -> Tensor:
    """Scales for [batch, row, column] weights: by range, or by least error given `importance`."""
    blocks = in_blocks(weight, quantizer.scale_grid(*weight.shape[1:]))
    if importance is None or quantizer.element.bits == 8 or quantizer.block[0] != 1:
        return range_scales(blocks.abs().amax((-3, -1)), quantizer)
    blocks = blocks.squeeze(2)
    importance = importance.unflatten(-1, blocks.shape[-2:])[:, None]
    rows = max(1, CPU_CHUNK // importance.numel()) if weight.is_cpu else weight.shape[1]
    # What ties a row's scales together waits until each block has chosen its own.
    alone = replace(quantizer, scales_in_fp8=False)
    found = torch.cat([_search(part, alone, importance) for part in blocks.split(rows, 1)], 1)
    return storable_scales(found, quantizer)


def _search(blocks: Tensor, quantizer: Quantizer, importance: Tensor) -> Tensor:
    assert quantizer.scale_type is not None
    covering = range_scales(blocks.abs().amax(-1, keepdim=True), quantizer)
    best, least = covering, torch.full_like(covering, torch.inf)
    for multiple in TRIALS[quantizer.scale_type]:
        scales = storable_scales(covering * multiple, quantizer)
        error = round_to_grid(blocks / scales, quantizer.element).mul_(scales).sub_(blocks)
        loss = error.square_().mul_(importance).sum(-1, keepdim=True)
        best, least = torch.where(loss < least, scales, best), torch.minimum(loss, least)
    return best[..., 0]
