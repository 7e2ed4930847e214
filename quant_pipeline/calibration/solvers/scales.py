"""Choose a scale for each block of weights."""

from dataclasses import replace

import torch
from torch import Tensor

from quant_pipeline.calibration.solvers import launchers
from quant_pipeline.formats.e4m3 import CPU_CHUNK
from quant_pipeline.formats.fused import fused
from quant_pipeline.formats.repeats import shapes_decide_cost
from quant_pipeline.formats.rounding import in_blocks, range_scales, round_to_grid, storable_scales
from quant_pipeline.formats.scheme import Quantizer

# The candidate scales, as multiples of the absmax scale, by element bits and scale type. Multiples
# below 1 clip the amax to get a finer grid. Those above 1 put the amax where E2M1's points are
# closer together. E4M3's grid repeats with each factor of 2, so the range from 1 to 2 is enough.
SCALE_MULTIPLES = {
    (4, "half"): (0.76, 0.82, 0.88, 0.94, 1.0, 1.07),
    (4, "e4m3"): (0.84, 0.92, 1.0, 1.08, 1.17, 1.27, 1.38, 1.5),
    (4, "e8m0"): (0.5, 1.0, 2.0),
    (8, "half"): tuple(2 ** (step / 32) for step in range(32)),
}


def block_scales(weight: Tensor, quantizer: Quantizer, importance: Tensor | None = None) -> Tensor:
    """Return block scales for [batch, row, column] weights.

    They are absmax scales, unless `importance` gives column weights for a least-error search.
    """
    blocks = in_blocks(weight, quantizer.scale_grid(*weight.shape[1:]))
    multiples = SCALE_MULTIPLES.get((quantizer.element.bits, quantizer.scale_type or ""))
    # A search gains nothing for blocks that span many rows, where chance alignments average out.
    if importance is None or multiples is None or quantizer.block[0] != 1:
        return range_scales(blocks.abs().amax((-3, -1)), quantizer)
    blocks = blocks.squeeze(2)
    importance = importance.unflatten(-1, blocks.shape[-2:])[:, None]
    rows = max(1, CPU_CHUNK // importance.numel()) if weight.is_cpu else weight.shape[1]
    # Storing scales in FP8 couples those of a row, so it is applied after each block's search.
    per_block = replace(quantizer, scales_in_fp8=False)
    found = torch.cat(
        [search_scales(part, per_block, importance, multiples) for part in blocks.split(rows, 1)], 1
    )
    return storable_scales(found, quantizer)


@shapes_decide_cost
@fused(launchers.search_scales)
def search_scales(
    blocks: Tensor, quantizer: Quantizer, importance: Tensor, multiples: tuple[float, ...]
) -> Tensor:
    """Return the scale with the least weighted error for each [batch, row, block, column] block."""
    covering = range_scales(blocks.abs().amax(-1, keepdim=True), quantizer)
    best, least = covering, torch.full_like(covering, torch.inf)
    for multiple in multiples:
        scales = storable_scales(covering * multiple, quantizer)
        error = round_to_grid(blocks / scales, quantizer.element).mul_(scales).sub_(blocks)
        loss = error.square_().mul_(importance).sum(-1, keepdim=True)
        best, least = torch.where(loss < least, scales, best), torch.minimum(loss, least)
    return best[..., 0]
