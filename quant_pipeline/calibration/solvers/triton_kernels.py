"""The solvers' inner loops as Triton kernels. Each is named after its reference in torch."""
# mypy: ignore-errors

import triton
import triton.language as tl

from quant_pipeline.formats.triton_kernels import (
    block_amax,
    range_scales,
    round_with_scale,
    storable_scales,
    tile_places,
)


@triton.jit
def search_scales_kernel(
    blocks, importance, out, count, size: tl.constexpr, blocks_per_row, blocks_per_matrix,
    multiples, grid, rule, SCALE_TYPE: tl.constexpr, BLOCKS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    # The rows of a matrix share one row of `importance`.
    importance += (block // blocks_per_matrix * blocks_per_row + block % blocks_per_row) * size
    covering = range_scales(block_amax(blocks, block, count, size, WIDTH), rule, SCALE_TYPE)
    best, least = covering, tl.full(covering.shape, float("inf"), tl.float32)
    for candidate in range(len(multiples)):
        scale = storable_scales(covering * pick(multiples, candidate), rule, SCALE_TYPE)
        loss = tl.zeros_like(scale)
        for first in range(0, size, WIDTH):
            place, inside = tile_places(block, count, size, first, WIDTH)
            values = tl.load(blocks + place, inside, 0.0)
            weights = tl.load(importance + first + tl.arange(0, WIDTH)[None, :], inside, 0.0)
            error = round_with_scale(values, scale, grid) - values
            loss += tl.sum(error * error * weights, 1, keep_dims=True)
        best, least = tl.where(loss < least, scale, best), tl.minimum(loss, least)
    tl.store(out + block, best, block < count)


@triton.jit
def quantize_batch_kernel(
    values, errors, start, anchor, scales, carried, feedback, feedback_stride, down, across,
    columns: tl.constexpr, rows, matrix_stride, grid, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Each program takes a few rows of one matrix through the columns of a lazy batch."""
    matrix, row = tl.program_id(1).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)
    tile = column[:, None] * rows + row[None, :]
    inside = (column[:, None] < columns) & (row[None, :] < rows)
    targets = tl.load(start + matrix * matrix_stride + tile, inside, 0.0)
    targets += tl.load(carried + matrix * columns * rows + tile, inside, 0.0)
    feedback += matrix * feedback_stride + column * down
    for j in range(columns):
        place = matrix * matrix_stride + j * rows + row
        target = tl.sum(tl.where(column[:, None] == j, targets, 0.0), 0)
        value = round_with_scale(target, tl.load(scales + place, row < rows, 1.0), grid)
        error = tl.load(anchor + place, row < rows, 0.0) - value
        tl.store(values + place, value, row < rows)
        tl.store(errors + place, error, row < rows)
        shares = tl.load(feedback + j * across, column < columns, 0.0)
        targets += shares[:, None] * error[None, :]


@triton.jit
def requantize_blocks_kernel(
    values, errors, scales, target, steps,
    pull, pull_matrix, pull_down, pull_across,
    factor, factor_matrix, factor_block, factor_down, factor_across,
    blocks: tl.constexpr, size: tl.constexpr, rows, matrix_stride, scales_stride,
    may_stay, multiples, grid, rule,
    SCALE_TYPE: tl.constexpr, BLOCKS: tl.constexpr, SIZE: tl.constexpr, CANDIDATES: tl.constexpr,
):  # fmt: skip
    """Each program takes one row of one matrix through the blocks of a lazy batch."""
    row, matrix = tl.program_id(0), tl.program_id(1).to(tl.int64)
    column, each_block = tl.arange(0, SIZE), tl.arange(0, BLOCKS)[:, None]
    inside = column < size
    # [block, column in block]
    columns, in_batch = each_block * size + column[None, :], (each_block < blocks) & inside[None, :]
    all_steps = tl.load(steps + (matrix * blocks * size + columns) * rows + row, in_batch, 0.0)
    candidate_multiples = pick(multiples, tl.arange(0, CANDIDATES))
    pull += matrix * pull_matrix
    for block in range(blocks):
        own = block * size + column
        place = matrix * matrix_stride + own * rows + row
        current = tl.load(values + place, inside, 0.0)
        step = tl.sum(tl.where(each_block == block, all_steps, 0.0), 0)
        covering = range_scales(tl.max(tl.abs(current + step)), rule, SCALE_TYPE)
        candidates = storable_scales(covering * candidate_multiples, rule, SCALE_TYPE)
        rounded, scale, loss, current_loss = round_block(
            current + step, step, candidates,
            factor + matrix * factor_matrix + block * factor_block, factor_down, factor_across,
            size, grid, SIZE, CANDIDATES,
        )  # fmt: skip
        moves = (may_stay == 0) | (loss < current_loss)
        rounded = tl.where(moves, rounded, current)
        # Several threads may hold a copy of one value, and all must have read it before it changes.
        tl.debug_barrier()
        tl.store(values + place, rounded, inside)
        tl.store(errors + place, tl.load(target + place, inside) - rounded, inside)
        tl.store(scales + matrix * scales_stride + block * rows + row, scale, moves)
        for later in range(block + 1, blocks):
            square = (later * size + column)[:, None] * pull_down + own[None, :] * pull_across
            shares = tl.load(pull + square, inside[:, None] & inside[None, :], 0.0)
            pulled = tl.sum(shares * (current - rounded)[None, :], 1)
            all_steps += tl.where(each_block == later, pulled[None, :], 0.0)


@triton.jit
def round_block(
    optimum, step, candidates, factor, down, across, size: tl.constexpr, grid,
    SIZE: tl.constexpr, CANDIDATES: tl.constexpr,
):  # fmt: skip
    """Run GPTQ on one row of a block, under every candidate scale at once.

    Return the best values, their scale and loss, and the loss of values that are `step` away.
    """
    column, candidate = tl.arange(0, SIZE), tl.arange(0, CANDIDATES)
    # [column, candidate]. A column holds its optimum, and so no error, until it is rounded.
    rounded = tl.broadcast_to(optimum[:, None], (SIZE, CANDIDATES))
    losses, step_loss = tl.zeros_like(candidates), 0.0
    for j in range(size):
        shares = tl.load(factor + column * down + j * across, column < size, 0.0)
        pivot = tl.load(factor + j * (down + across))
        carried = tl.div_rn(tl.sum(shares[:, None] * (optimum[:, None] - rounded), 0), pivot)
        compensated = tl.sum(tl.where(column == j, optimum, 0.0)) + carried
        value = round_with_scale(compensated, candidates, grid)
        rounded = tl.where(column[:, None] == j, value[None, :], rounded)
        # These are entry j of U' d, where d is each candidate's distance, or the step.
        distance, step_distance = pivot * (compensated - value), tl.sum(shares * step)
        losses += distance * distance
        step_loss += step_distance * step_distance
    least, best = tl.min(losses, 0, return_indices=True)
    chosen = tl.sum(tl.where(candidate[None, :] == best, rounded, 0.0), 1)
    return chosen, tl.sum(tl.where(candidate == best, candidates, 0.0)), least, step_loss


@triton.jit
def pick(numbers, index):
    """Index a tuple at run time. An index beyond its end gives the last number."""
    found = tl.where(index >= 0, numbers[0], 0.0)
    for place in tl.static_range(1, len(numbers)):
        found = tl.where(index >= place, numbers[place], found)
    return found
