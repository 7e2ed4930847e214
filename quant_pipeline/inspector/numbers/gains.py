"""A layer with the checkpoint's scales, and none of its rounding.

Rounding and its compensation scatter a matrix's values, by an amount that depends on the method.
Folds and wrong scales multiply whole columns, rows or blocks. Once the scatter is gone, sound folds
cancel almost exactly, so a far smaller fault shows.
"""

import math

import torch
from torch import Tensor

from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.runtime.layer import Layer, Overlay

# Each round fits the columns' gains and then the blocks'.
ROUNDS = 3


def without_scatter(checkpoint: StoredCheckpoint, before: Layer, after: Layer) -> Layer:
    tensors = {}
    for linear in after.linears:
        if linear.name in checkpoint.known:
            width = math.gcd(checkpoint.known[linear.name][1].weights.block[1] or 0, linear.columns)
            source, stored = before.tensor(linear.weight), after.tensor(linear.weight)
            tensors[linear.weight] = _rescaled(source, stored, width)
    return after.with_overlay(Overlay(tensors))


def _rescaled(source: Tensor, stored: Tensor, width: int) -> Tensor:
    """The source times the gain for each column, and each block of a row, that fits `stored`."""
    # [row, block, column in block]
    fitted, stored = (x.unflatten(1, (-1, width)) for x in (source.clone(), stored))
    # Summing magnitudes, not squares, keeps one huge weight from deciding its column's gain.
    signs = fitted.sign()
    for _ in range(ROUNDS):
        fitted *= _gain(fitted, stored, signs, 0)
        fitted *= _gain(fitted, stored, fitted, 2)
    return fitted.flatten(1)


def _gain(fitted: Tensor, stored: Tensor, weights: Tensor, axis: int) -> Tensor:
    wanted, now = (torch.linalg.vecdot(x, weights, dim=axis) for x in (stored, fitted))
    return (wanted / now).nan_to_num(0, 0, 0).unsqueeze(axis)
