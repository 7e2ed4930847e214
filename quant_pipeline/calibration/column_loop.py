"""The column loop that error compensation and coordinate descent share.

For each column j in turn, and every row at once:

    value[j] = nearest(start[j] + sum(feedback[j, i] * (anchor[i] - value[i]) for i < j))

Tensors are [batch, column, row]. Columns go in blocks, so most of the sum is one matrix product.
"""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from shutil import which

import numba
import numpy as np
import torch
from torch import Tensor

from quant_pipeline.formats import Element
from quant_pipeline.formats.rounding import EXPONENT_BITS, round_to_grid
from quant_pipeline.models.arithmetic import linear

BLOCK = 64


def sweep(
    start: Tensor, anchor: Tensor, scales: Tensor, feedback: Tensor, element: Element
) -> Tensor:
    values, errors = torch.empty_like(start), torch.empty_like(start)
    round_columns = _column_loop(start.device.type)
    for first in range(0, start.shape[1], BLOCK):
        block = slice(first, first + BLOCK)
        carried = linear(feedback[:, block, :first], errors[:, :first].mT)
        values[:, block] = round_columns(
            (start[:, block] + carried).contiguous(),
            anchor[:, block].contiguous(),
            scales[:, block].contiguous(),
            feedback[:, block, block].contiguous(),
            element,
        )
        errors[:, block] = anchor[:, block] - values[:, block]
    return values


@cache
def _column_loop(device: str) -> Callable[[Tensor, Tensor, Tensor, Tensor, Element], Tensor]:
    if device == "cpu":
        return round_columns_compiled
    # Triton builds its launcher with a C compiler, which a slim image may lack.
    if device == "cuda" and find_spec("triton") and (which("gcc") or which("clang")):
        from quant_pipeline.calibration.column_loop_triton import round_columns_with_triton

        return round_columns_with_triton
    return round_columns_with_torch


def round_columns_with_torch(
    targets: Tensor, anchor: Tensor, scales: Tensor, feedback: Tensor, element: Element
) -> Tensor:
    """Runs on any device, and never waits for it. Overwrites `targets` with the result."""
    for j in range(targets.shape[1]):
        targets[:, j] = round_to_grid(targets[:, j] / scales[:, j], element) * scales[:, j]
        error = anchor[:, j] - targets[:, j]
        targets[:, j + 1 :].addcmul_(feedback[:, j + 1 :, j, None], error[:, None])
    return targets


def round_columns_compiled(
    targets: Tensor, anchor: Tensor, scales: Tensor, feedback: Tensor, element: Element
) -> Tensor:
    """The same loop as machine code, for the CPU."""
    grid = (element.lowest, element.highest, element.min_normal, 2.0**-element.mantissa)
    arrays = (tensor.numpy() for tensor in (targets, anchor, scales, feedback))
    _round_columns(*arrays, *map(np.float32, grid))
    return targets


@numba.njit(cache=True, error_model="numpy")
def _round_columns(targets, anchor, scales, feedback, lowest, highest, min_normal, spacing):  # type: ignore[no-untyped-def]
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
