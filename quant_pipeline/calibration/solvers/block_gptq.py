"""GPTQ with dynamic groups: each block's scale is chosen on reaching it, for `--method max`.

A scale suits a small block partly by luck, because its weights happen to lie near the grid. `gptq`
fixes the scales first, and error compensation then moves the weights off that grid. Here whole
blocks are processed in act order. Each block is quantized under every candidate scale, and each row
keeps the scale with the least loss. A second sweep repeats this for each block, with all the other
blocks fixed.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from quant_pipeline.calibration.solvers import launchers
from quant_pipeline.calibration.solvers.cholesky import upper_factor
from quant_pipeline.calibration.solvers.cpu_loop import best_rounding
from quant_pipeline.calibration.solvers.gptq import (
    BATCH_ON_GPU,
    lazy_batches,
    reordered,
    take_rows,
)
from quant_pipeline.formats.fused import fused
from quant_pipeline.formats.repeats import shapes_decide_cost
from quant_pipeline.formats.rounding import range_scales, round_to_grid, storable_scales
from quant_pipeline.formats.scheme import Quantizer
from quant_pipeline.runtime.arithmetic import linear

# Like `scales.SCALE_MULTIPLES`, but finer. Power-of-two scales are omitted, because they offer too
# little choice to make up for the coarser act order.
SCALE_MULTIPLES = {
    (4, "half"): tuple(0.74 + step / 50 for step in range(20)),
    (4, "e4m3"): tuple(0.84 * 2 ** (step / 11) for step in range(12)),
}


class Sweep(NamedTuple):
    # [batch, block, column in block, column]: how far each error moves a block's optimum.
    pull: Tensor
    # [batch, block, column in block, column in block]: U, such that a distance d from that optimum
    # costs |U' d|^2.
    factor: Tensor


@dataclass(frozen=True)
class BlockFactors:
    # [batch, block, column in block]: the column indices, in the order that they are quantized.
    order: Tensor
    sweeps: tuple[Sweep, Sweep]
    # True for each H whose Cholesky factorization failed.
    failed: Tensor


def suits_blocks(quantizer: Quantizer) -> bool:
    # When scales are themselves stored in FP8, each depends on the rest of its row.
    return (
        quantizer.element.bits,
        quantizer.scale_type,
    ) in SCALE_MULTIPLES and not quantizer.scales_in_fp8


def factorize_blocks(hessian: Tensor, quantizer: Quantizer) -> BlockFactors:
    blocks = quantizer.scale_grid(1, hessian.shape[1])[1], -1
    diagonal = hessian.diagonal(dim1=1, dim2=2).unflatten(1, blocks)
    ranked = diagonal.sum(2).argsort(descending=True, stable=True)
    within = take_rows(diagonal.argsort(descending=True, stable=True), ranked)
    order = ranked[..., None] * diagonal.shape[2] + within
    hessian = reordered(hessian, order.flatten(1))

    def diagonal_blocks(rows: Tensor) -> Tensor:
        return rows.unflatten(3, blocks).diagonal(dim1=1, dim2=3).movedim(3, 1)

    # In the first sweep, later blocks can compensate for a block's error. In the second they
    # cannot.
    factor, failed = upper_factor(hessian)
    rows = factor.mT.unflatten(1, blocks)
    lower = diagonal_blocks(rows).clone()
    first = Sweep(torch.linalg.solve_triangular(lower, rows, upper=False), lower.mT)
    del factor
    rows = hessian.unflatten(1, blocks)
    block_hessians = diagonal_blocks(rows)
    second = Sweep(
        torch.linalg.inv_ex(block_hessians).inverse @ rows, upper_factor(block_hessians)[0]
    )
    return BlockFactors(order, (first, second), failed)


@shapes_decide_cost
def block_gptq(
    weight: Tensor, factors: BlockFactors, quantizer: Quantizer
) -> tuple[Tensor, Tensor]:
    """Return codes and block scales for [batch, row, column] weights, already globally scaled."""
    order = factors.order
    # Tensors are [batch, block, column in block, row]. A block has no error until it is quantized.
    target = take_rows(weight.mT, order.flatten(1)).unflatten(1, order.shape[1:])
    values, errors, scales = target.clone(), torch.zeros_like(target), target[:, :, :1].clone()
    multiples = SCALE_MULTIPLES[quantizer.element.bits, quantizer.scale_type or ""]
    # The blocks in one lazy batch, which takes one matrix product and, on a GPU, one kernel.
    count = 1 if weight.is_cpu else max(1, BATCH_ON_GPU // order.shape[2])
    batches = lazy_batches(count, values, errors, scales, target)
    all_errors, width = errors.flatten(1, 2).mT, count * order.shape[2]
    for sweep in factors.sweeps:
        may_stay = sweep is not factors.sweeps[0]
        for index, (pull, factor) in enumerate(lazy_batches(count, *sweep)):
            pull = pull.flatten(1, 2)
            steps, within = linear(pull, all_errors), pull[..., index * width : (index + 1) * width]
            tensors = *batches[index], steps, within, factor
            requantize_blocks(*tensors, quantizer, multiples, may_stay)  # type: ignore[call-arg, arg-type]
    codes = round_to_grid(values.div_(scales), quantizer.element).flatten(1, 2)
    return (
        take_rows(codes, order.flatten(1).argsort()).mT,
        take_rows(scales[:, :, 0], order[:, :, 0].argsort()).mT,
    )


@fused(launchers.requantize_blocks)
def requantize_blocks(
    values: Tensor,
    errors: Tensor,
    scales: Tensor,
    target: Tensor,
    steps: Tensor,
    pull: Tensor,
    factor: Tensor,
    quantizer: Quantizer,
    multiples: tuple[float, ...],
    may_stay: bool,
) -> None:
    """Update the `values`, `errors` and `scales` of a lazy batch of blocks, one block at a time.

    `steps` [batch, column, row] leads each block to its optimum under the errors so far, and `pull`
    [batch, column, column] is how the batch's own errors change that. With `may_stay`, a row keeps
    its current values unless the new ones have a lower loss.
    """
    blocks, size = values.shape[1:3]
    for block in range(blocks):
        own = slice(block * size, (block + 1) * size)
        current, step = values[:, block], steps[:, own]
        rounded, scale, loss = _round_block(current + step, factor[:, block], quantizer, multiples)
        if may_stay:
            stays = _loss(step, factor[:, block]) <= loss
            rounded = torch.where(stays, current, rounded)
            scale = torch.where(stays, scales[:, block], scale)
        if block + 1 < blocks:
            steps = steps + pull[..., own] @ (current - rounded)
        values[:, block], scales[:, block] = rounded, scale
        errors[:, block] = target[:, block] - rounded


@shapes_decide_cost
def _round_block(
    optimum: Tensor, factor: Tensor, quantizer: Quantizer, multiples: tuple[float, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    """Quantize a [batch, column, row] block. Return its values, and each row's scale and loss."""
    covering = range_scales(optimum.abs().amax(1, keepdim=True), quantizer)
    scales = storable_scales(covering * optimum.new_tensor(multiples)[:, None], quantizer)
    return best_rounding(optimum, scales, factor, quantizer.element)


def _loss(distance: Tensor, factor: Tensor) -> Tensor:
    return (factor.mT @ distance).square_().sum(1, keepdim=True)
