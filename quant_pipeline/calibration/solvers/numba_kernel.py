"""The loops of `cpu_loop`, compiled for a CPU."""

# mypy: allow-untyped-defs

import numba
import numpy as np

from quant_pipeline.formats.rounding import EXPONENT_BITS

# How many rows `best_rounding` takes at a time, so that their errors stay in the fastest cache.
TILE = 64


@numba.njit(cache=True, error_model="numpy")
def column_loop(targets, anchor, scales, feedback, lowest, highest, min_normal, spacing):
    batches, columns, rows = targets.shape
    error = np.empty(rows, np.float32)
    for b in range(batches):
        for j in range(columns):
            for r in range(rows):
                value, scale = targets[b, j, r], scales[b, j, r]
                targets[b, j, r] = _nearest(value, scale, lowest, highest, min_normal, spacing)
                error[r] = anchor[b, j, r] - targets[b, j, r]
            for later in range(j + 1, columns):
                share, target = feedback[b, later, j], targets[b, later]
                for r in range(rows):
                    target[r] += share * error[r]


@numba.njit(cache=True, error_model="numpy")
def best_rounding(
    values, scale, loss, optimum, scales, factor, lowest, highest, min_normal, spacing
):
    batches, columns, rows = optimum.shape
    squares, lines = np.zeros((3, columns, TILE), np.float32), np.ones((3, TILE), np.float32)
    # Indexing tells the compiler that these are contiguous, which unpacking doesn't.
    wanted, rounded, errors = squares[0], squares[1], squares[2]
    steps, aims, costs, width = lines[0], lines[1], lines[2], lines.shape[1]
    for b in range(batches):
        shares = factor[b].T.copy()
        for first in range(0, rows, TILE):
            count = min(TILE, rows - first)
            tile = slice(first, first + count)
            wanted[:, :count] = optimum[b, :, tile]
            for candidate in range(scales.shape[1]):
                steps[:count], costs[:] = scales[b, candidate, tile], 0
                for j in range(columns):
                    _carry(aims, shares[j], errors, j)
                    pivot = shares[j, j]
                    # The compiler vectorizes a loop only if it touches few arrays.
                    for r in range(width):
                        aims[r] = wanted[j, r] + aims[r] / pivot
                    for r in range(width):
                        rounded[j, r] = _nearest(
                            aims[r], steps[r], lowest, highest, min_normal, spacing
                        )
                    for r in range(width):
                        errors[j, r] = wanted[j, r] - rounded[j, r]
                    for r in range(width):
                        distance = pivot * (aims[r] - rounded[j, r])
                        costs[r] += distance * distance
                for r in range(count):
                    if candidate == 0 or costs[r] < loss[b, 0, first + r]:
                        loss[b, 0, first + r], scale[b, 0, first + r] = costs[r], steps[r]
                        for j in range(columns):
                            values[b, j, first + r] = rounded[j, r]


@numba.njit(inline="always")
def _nearest(value, scale, lowest, highest, min_normal, spacing):
    scaled = np.float32(min(max(value / scale, lowest), highest))
    octave = np.int32(scaled.view(np.int32) & EXPONENT_BITS).view(np.float32)
    step = max(octave, min_normal) * spacing
    return np.rint(scaled / step) * step * scale


@numba.njit(fastmath={"contract"})
def _carry(total, shares, errors, count):
    """Set `total` to the weighted sum of the first `count` errors. Four at a time is faster."""
    for r in range(len(total)):
        total[r] = 0
    for four in range(count // 4):
        s, e = shares[4 * four :], errors[4 * four :]
        s0, s1, s2, s3 = s[0], s[1], s[2], s[3]
        for r in range(len(total)):
            total[r] = total[r] + s0 * e[0, r] + s1 * e[1, r] + s2 * e[2, r] + s3 * e[3, r]
    for i in range(count - count % 4, count):
        for r in range(len(total)):
            total[r] += shares[i] * errors[i, r]
