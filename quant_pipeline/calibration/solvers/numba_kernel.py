"""`cpu_loop.column_loop`, compiled for a CPU."""

import numba
import numpy as np
from torch import Tensor

from quant_pipeline.formats.rounding import EXPONENT_BITS


def column_loop_with_numba(
    targets: Tensor, anchor: Tensor, scales: Tensor, feedback: Tensor, grid: list[float]
) -> None:
    arrays = (tensor.numpy() for tensor in (targets, anchor, scales, feedback))
    _column_loop(*arrays, *map(np.float32, grid))


@numba.njit(cache=True, error_model="numpy")
def _column_loop(targets, anchor, scales, feedback, lowest, highest, min_normal, spacing):  # type: ignore[no-untyped-def]
    batches, columns, rows = targets.shape
    scaled, octave, error = np.empty((3, rows), np.float32)
    for b in range(batches):
        for j in range(columns):
            for r in range(rows):
                scaled[r] = min(max(targets[b, j, r] / scales[b, j, r], lowest), highest)
            np.bitwise_and(scaled.view(np.int32), np.int32(EXPONENT_BITS), octave.view(np.int32))
            for r in range(rows):
                step = max(octave[r], min_normal) * spacing
                targets[b, j, r] = np.rint(scaled[r] / step) * step * scales[b, j, r]
                error[r] = anchor[b, j, r] - targets[b, j, r]
            for later in range(j + 1, columns):
                share, target = feedback[b, later, j], targets[b, later]
                for r in range(rows):
                    target[r] += share * error[r]
