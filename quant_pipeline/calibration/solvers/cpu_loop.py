"""GPTQ's loops over a lazy batch or a block of columns, in torch and compiled by Numba."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quant_pipeline.formats.launchers import grid_of
from quant_pipeline.formats.rounding import round_to_grid
from quant_pipeline.formats.scheme import Element

# The GPU benchmark also runs where Numba isn't installed.
HAS_NUMBA = find_spec("numba") is not None

# Each compiled loop is a torch operator, so that the profiler and the estimator see it as one step.
SCHEMAS = {
    "column_loop": "Tensor(a!) targets, Tensor anchor, Tensor scales, Tensor feedback",
    "best_rounding": "Tensor(a!) values, Tensor(b!) scale, Tensor(c!) loss, "
    "Tensor optimum, Tensor scales, Tensor factor",
}


def column_loop(
    targets: Tensor, anchor: Tensor, scales: Tensor, feedback: Tensor, element: Element
) -> Tensor:
    """Round each column of [batch, column, row] `targets`, and pass its error to the later ones."""
    if targets.is_cpu and HAS_NUMBA:
        tensors = [tensor.contiguous() for tensor in (targets, anchor, scales, feedback)]
        torch.ops.quant_pipeline.column_loop(*tensors, grid_of(element))
        return tensors[0]
    for j in range(targets.shape[1]):
        targets[:, j] = round_to_grid(targets[:, j] / scales[:, j], element) * scales[:, j]
        error = anchor[:, j] - targets[:, j]
        targets[:, j + 1 :] += feedback[:, j + 1 :, j, None] * error[:, None]
    return targets


def best_rounding(
    optimum: Tensor, scales: Tensor, factor: Tensor, element: Element
) -> tuple[Tensor, Tensor, Tensor]:
    """Run GPTQ on a [batch, column, row] block under each of its [batch, candidate, row] scales.

    Return the values of each row's best candidate, and its scale and loss. A distance d from the
    optimum costs |U' d|^2, where U is the upper triangular `factor`.
    """
    if optimum.is_cpu and HAS_NUMBA:
        given = [tensor.contiguous() for tensor in (optimum, scales, factor)]
        values, (scale, loss) = (
            torch.empty_like(given[0]),
            optimum.new_empty(2, *scales[:, :1].shape),
        )
        torch.ops.quant_pipeline.best_rounding(values, scale, loss, *given, grid_of(element))
        return values, scale, loss
    # All candidates are solved at once, as extra rows.
    target, steps = optimum.repeat(1, 1, scales.shape[1]), scales.flatten(1)[:, None]
    feedback = (factor / factor.diagonal(dim1=1, dim2=2)[:, None]).mT
    values = column_loop(target.clone(), target, steps.expand_as(target), feedback, element)
    losses = (factor.mT @ (target - values)).square_().sum(1).view(scales.shape)
    loss, best = losses.min(1, keepdim=True)
    chosen = best * optimum.shape[2] + torch.arange(optimum.shape[2], device=best.device)
    return values.gather(2, chosen.expand_as(optimum)), scales.gather(1, best), loss


def _run_compiled(name: str, *arguments: Any) -> None:
    # Numba is imported on first use, because that takes about a second.
    from quant_pipeline.calibration.solvers import numba_kernel

    *tensors, grid = arguments
    getattr(numba_kernel, name)(*(tensor.numpy() for tensor in tensors), *map(np.float32, grid))


for name, schema in SCHEMAS.items():
    torch.library.define(f"quant_pipeline::{name}", f"({schema}, float[] grid) -> ()")
    torch.library.impl(f"quant_pipeline::{name}", "default", partial(_run_compiled, name))
