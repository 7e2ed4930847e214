"""Factor and invert stacks of damped Hessians, without waiting for the GPU.

On a GPU the work is done in panels, so that nearly all of it is matrix products over the whole
stack. cuSOLVER's batched Cholesky is meant for small matrices, and torch's `cholesky_inverse`
takes 2 n^3 operations there, where 2/3 n^3 are enough.
"""

import torch
from torch import Tensor

from quant_pipeline.formats.repeats import shapes_decide_cost

PANEL = 512


@shapes_decide_cost
def upper_factor(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """Return the upper triangular U with H = U U', and whether that failed, for each H."""
    return _factor_whole(hessian) if hessian.is_cpu else factor_in_panels(hessian)


@shapes_decide_cost
def inverse(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """Return each H's inverse and whether it has none, in which case the identity is returned."""
    if not hessian.is_cpu:
        return invert_in_panels(hessian)
    lower, info = torch.linalg.cholesky_ex(hessian)
    return torch.cholesky_inverse(identity_where(info > 0, lower)), info > 0


def identity_where(failed: Tensor, matrices: Tensor) -> Tensor:
    """Overwrite the matrices that failed with the identity."""
    failed = failed[..., None]
    matrices.masked_fill_(failed[..., None], 0).diagonal(dim1=-2, dim2=-1).masked_fill_(failed, 1)
    return matrices


def factor_in_panels(hessian: Tensor, width: int = PANEL) -> tuple[Tensor, Tensor]:
    factor, failures = torch.zeros_like(hessian), []
    for first in reversed(range(0, hessian.shape[-1], width)):
        last = first + width
        panel = slice(first, last)
        later = factor[..., :last, last:]
        columns = hessian[..., :last, panel] - later @ later[..., panel, :].mT
        corner, failed = _factor_whole(columns[..., panel, :])
        factor[..., panel, panel] = corner
        factor[..., :first, panel] = torch.linalg.solve_triangular(
            corner.mT, columns[..., :first, :], upper=False, left=False
        )
        failures.append(failed)
    return factor, torch.stack(failures).any(0)


def invert_in_panels(hessian: Tensor, width: int = PANEL) -> tuple[Tensor, Tensor]:
    """Overwrite U with its inverse W, and then return W' W."""
    factor, failed = factor_in_panels(hessian, width)
    factor = identity_where(failed, factor)
    panels = [slice(first, first + width) for first in range(0, hessian.shape[-1], width)]
    for panel in panels:
        corner, earlier = factor[..., panel, panel], slice(panel.start)
        identity = torch.eye(corner.shape[-1], dtype=corner.dtype, device=corner.device)
        corner.copy_(torch.linalg.solve_triangular(corner, identity, upper=True))
        above = factor[..., earlier, panel]
        above.copy_(factor[..., earlier, earlier] @ (above @ -corner))
    result = torch.empty_like(factor)
    for panel in panels:
        rows = factor[..., : panel.stop, :]
        result[..., panel, panel.start :] = rows[..., panel].mT @ rows[..., panel.start :]
        result[..., panel.stop :, panel] = result[..., panel, panel.stop :].mT
    return result, failed


def _factor_whole(hessian: Tensor) -> tuple[Tensor, Tensor]:
    lower, info = torch.linalg.cholesky_ex(hessian.flip(-2, -1))
    return lower.flip(-2, -1), info > 0
