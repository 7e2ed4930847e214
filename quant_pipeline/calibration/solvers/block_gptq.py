"""GPTQ that chooses each block's scale on reaching the block, for `--method max`.

A scale suits a few weights partly by luck, as they happen to lie near its grid. `gptq` fixes the
scales first, and compensation then moves the weights off that grid. Here whole blocks go in act
order. Each is rounded under every trial scale, and each row keeps the one with the least loss.
A second sweep does the same to each block, given all the others.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from quant_pipeline.calibration.solvers.gptq import quantize_columns, reordered, take_rows
from quant_pipeline.formats.repeats import shapes_decide_cost
from quant_pipeline.formats.rounding import range_scales, round_to_grid, storable_scales
from quant_pipeline.formats.scheme import Quantizer
from quant_pipeline.runtime.arithmetic import linear

# As in `scales.TRIALS`, but finer. Powers of two leave too little choice to pay for the order.
TRIALS = {
    (4, "half"): tuple(0.74 + step / 50 for step in range(20)),
    (4, "e4m3"): tuple(0.84 * 2 ** (step / 11) for step in range(12)),
}


class Sweep(NamedTuple):
    # [batch, block, column in block, column]: how far each error moves a block's optimum.
    pull: Tensor
    # [batch, block, column in block, the same]: U. A distance d from that optimum costs |U' d|^2.
    factor: Tensor


@dataclass(frozen=True)
class BlockFactors:
    # [batch, block, column in block]: columns, in the order that they are rounded.
    order: Tensor
    sweeps: tuple[Sweep, Sweep]
    # Nonzero for each H that has no factor.
    failed: Tensor


def suits_blocks(quantizer: Quantizer) -> bool:
    # Scales in FP8 depend on the rest of their row.
    return (quantizer.element.bits, quantizer.scale_type) in TRIALS and not quantizer.scales_in_fp8


def factorize_blocks(hessian: Tensor, quantizer: Quantizer) -> BlockFactors:
    blocks = quantizer.scale_grid(1, hessian.shape[1])[1], -1
    busy = hessian.diagonal(dim1=1, dim2=2).unflatten(1, blocks)
    ranked = busy.sum(2).argsort(descending=True, stable=True)
    within = take_rows(busy.argsort(descending=True, stable=True), ranked)
    order = ranked[..., None] * busy.shape[2] + within
    hessian = reordered(hessian, order.flatten(1))

    def diagonal_blocks(rows: Tensor) -> Tensor:
        return rows.unflatten(3, blocks).diagonal(dim1=1, dim2=3).movedim(3, 1)

    # At first the later blocks are free to make up for a block's error. After that they aren't.
    factor, failed = _upper_factor(hessian)
    rows = factor.mT.unflatten(1, blocks)
    lower = diagonal_blocks(rows).clone()
    first = Sweep(torch.linalg.solve_triangular(lower, rows, upper=False), lower.mT)
    del factor
    rows = hessian.unflatten(1, blocks)
    own = diagonal_blocks(rows)
    second = Sweep(torch.linalg.inv_ex(own).inverse @ rows, _upper_factor(own)[0])
    return BlockFactors(order, (first, second), failed)


def _upper_factor(hessian: Tensor) -> tuple[Tensor, Tensor]:
    factor, failed = torch.linalg.cholesky_ex(hessian.flip(-2, -1))
    return factor.flip(-2, -1), failed


@shapes_decide_cost
def block_gptq(
    weight: Tensor, factors: BlockFactors, quantizer: Quantizer
) -> tuple[Tensor, Tensor]:
    """Codes and block scales for weights [batch, row, column], once divided by a global scale."""
    order = factors.order
    # [batch, block, column in block, row]. A block has no error until it is first rounded.
    wanted = take_rows(weight.mT, order.flatten(1)).unflatten(1, order.shape[1:])
    values, errors, scales = wanted.clone(), torch.zeros_like(wanted), wanted[:, :, :1].clone()
    for sweep in factors.sweeps:
        for block in range(order.shape[1]):
            factor, step = (
                sweep.factor[:, block],
                linear(sweep.pull[:, block], errors.flatten(1, 2).mT),
            )
            rounded, scale, loss = _round_block(values[:, block] + step, factor, quantizer)
            if sweep is not factors.sweeps[0]:
                stays = _loss(step, factor) <= loss
                rounded = torch.where(stays, values[:, block], rounded)
                scale = torch.where(stays, scales[:, block], scale)
            values[:, block], scales[:, block] = rounded, scale
            errors[:, block] = wanted[:, block] - rounded
    codes = round_to_grid(values.div_(scales), quantizer.element).flatten(1, 2)
    return (
        take_rows(codes, order.flatten(1).argsort()).mT,
        take_rows(scales[:, :, 0], order[:, :, 0].argsort()).mT,
    )


@shapes_decide_cost
def _round_block(
    optimum: Tensor, factor: Tensor, quantizer: Quantizer
) -> tuple[Tensor, Tensor, Tensor]:
    """For a [batch, column, row] block: its values, and each row's scale and loss."""
    trials = TRIALS[quantizer.element.bits, quantizer.scale_type or ""]
    covering = range_scales(optimum.abs().amax(1, keepdim=True), quantizer)
    # The trials lie side by side, as more rows.
    scales = storable_scales(torch.cat([covering * one for one in trials], 2), quantizer)
    wanted = optimum.repeat(1, 1, len(trials))
    feedback = (factor / factor.diagonal(dim1=1, dim2=2)[:, None]).mT
    values = quantize_columns(wanted, wanted, scales.expand_as(wanted), feedback, quantizer.element)
    loss, best = _loss(wanted - values, factor).unflatten(2, (len(trials), -1)).min(2)
    chosen = best * optimum.shape[2] + torch.arange(optimum.shape[2], device=best.device)
    return values.gather(2, chosen.expand_as(optimum)), scales.gather(2, chosen), loss


def _loss(distance: Tensor, factor: Tensor) -> Tensor:
    return (factor.mT @ distance).square_().sum(1, keepdim=True)
