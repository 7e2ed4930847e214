"""Reconstruct a layer with the checkpoint's scales but without its rounding error.

Rounding and GPTQ's compensation add noise to each weight, by an amount that depends on the method.
Folds and wrong scales instead multiply whole columns, rows or blocks. With the noise removed,
correct folds cancel almost exactly, so a much smaller scale error becomes visible.
"""

import math
from functools import partial

import torch
from torch import Tensor

from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.models.inventory import Linear
from quant_pipeline.runtime.layer import Layer, Overlay
from quant_pipeline.runtime.lazy import LazyTensors

# Each round fits the columns' gains and then the blocks'.
ROUNDS = 3


def without_scatter(checkpoint: StoredCheckpoint, before: Layer, after: Layer) -> Layer:
    """Return `after` with each quantized weight replaced by a rescaled copy of the source's."""

    def rescaled(linear: Linear) -> Tensor:
        width = math.gcd(checkpoint.known[linear.name][1].weights.block[1] or 0, linear.columns)
        return _rescaled(before.tensor(linear.weight), after.tensor(linear.weight), width)

    quantized = [linear for linear in after.linears if linear.name in checkpoint.known]
    tensors = LazyTensors({linear.weight: partial(rescaled, linear) for linear in quantized})
    return after.with_overlay(Overlay(tensors))


def _rescaled(source: Tensor, stored: Tensor, width: int) -> Tensor:
    """Scale each column of `source`, and each block of each row, to best fit `stored`."""
    # [row, block, column in block]
    fitted, stored = (x.unflatten(1, (-1, width)) for x in (source.clone(), stored))
    # Summing magnitudes, not squares, keeps one huge weight from deciding its column's gain.
    signs = fitted.sign()
    for _ in range(ROUNDS):
        fitted *= _gain(fitted, stored, signs, 0)
        fitted *= _gain(fitted, stored, fitted, 2)
    return fitted.flatten(1)


def _gain(fitted: Tensor, stored: Tensor, weights: Tensor, axis: int) -> Tensor:
    target, current = (torch.linalg.vecdot(x, weights, dim=axis) for x in (stored, fitted))
    return (target / current).nan_to_num(0, 0, 0).unsqueeze(axis)
