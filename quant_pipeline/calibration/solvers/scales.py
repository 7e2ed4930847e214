"""Choosing a scale for each block of weights."""

from dataclasses import replace

import torch
from torch import Tensor

from quant_pipeline.formats.e4m3 import CPU_CHUNK
from quant_pipeline.formats.repeats import shapes_decide_cost
from quant_pipeline.formats.rounding import in_blocks, range_scales, round_to_grid, storable_scales
from quant_pipeline.formats.scheme import Quantizer

# By the elements' bits and the scales' type: multiples of the scale that just covers a block.
# Below 1 they clip the peak for a finer grid. Above 1 they put the peak where E2M1's points are
# closer together. E4M3's grid repeats in each octave, so one octave holds every choice.
TRIALS = {
    (4, "half"): (0.76, 0.82, 0.88, 0.94, 1.0, 1.07),
    (4, "e4m3"): (0.84, 0.92, 1.0, 1.08, 1.17, 1.27, 1.38, 1.5),
    (4, "e8m0"): (0.5, 1.0, 2.0),
    (8, "half"): tuple(2 ** (step / 32) for step in range(32)),
}


def block_scales(weight: Tensor, quantizer: Quantizer, importance: Tensor | None = None) -> Tensor:
    """Scales for [batch, row, column] weights: by range, or by least error given `importance`."""
    blocks = in_blocks(weight, quantizer.scale_grid(*weight.shape[1:]))
    trials = TRIALS.get((quantizer.element.bits, quantizer.scale_type or ""))
    # Over many rows, the luck of each averages out.
    if importance is None or trials is None or quantizer.block[0] != 1:
        return range_scales(blocks.abs().amax((-3, -1)), quantizer)
    blocks = blocks.squeeze(2)
    importance = importance.unflatten(-1, blocks.shape[-2:])[:, None]
    rows = max(1, CPU_CHUNK // importance.numel()) if weight.is_cpu else weight.shape[1]
    # What ties a row's scales together waits until each block has chosen its own.
    alone = replace(quantizer, scales_in_fp8=False)
    found = torch.cat(
        [_search(part, alone, importance, trials) for part in blocks.split(rows, 1)], 1
    )
    return storable_scales(found, quantizer)


@shapes_decide_cost
def _search(
    blocks: Tensor, quantizer: Quantizer, importance: Tensor, trials: tuple[float, ...]
) -> Tensor:
    covering = range_scales(blocks.abs().amax(-1, keepdim=True), quantizer)
    best, least = covering, torch.full_like(covering, torch.inf)
    for multiple in trials:
        scales = storable_scales(covering * multiple, quantizer)
        error = round_to_grid(blocks / scales, quantizer.element).mul_(scales).sub_(blocks)
        loss = error.square_().mul_(importance).sum(-1, keepdim=True)
        best, least = torch.where(loss < least, scales, best), torch.minimum(loss, least)
    return best[..., 0]
