"""GPTQ's loop over the columns of one lazy batch, in torch and compiled for a CPU by Numba."""

from importlib.util import find_spec

import torch
from torch import Tensor

from quant_pipeline.formats.launchers import grid_of
from quant_pipeline.formats.rounding import round_to_grid
from quant_pipeline.formats.scheme import Element

# The GPU benchmark also runs where Numba isn't installed.
HAS_NUMBA = find_spec("numba") is not None

# The compiled loop is a torch operator, so that the profiler and the estimator see it as one step.
OPERATOR = "quant_pipeline::column_loop"
SCHEMA = "(Tensor(a!) targets, Tensor anchor, Tensor scales, Tensor feedback, float[] grid) -> ()"
torch.library.define(OPERATOR, SCHEMA)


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


@torch.library.impl(OPERATOR, "default")
def _compiled(*arguments: object) -> None:
    # Numba is imported on first use, because that takes about a second.
    from quant_pipeline.calibration.solvers.numba_kernel import column_loop_with_numba

    column_loop_with_numba(*arguments)  # type: ignore[arg-type]
