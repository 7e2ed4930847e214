"""Rounding a batch of matrices so that their outputs change least.

The loss of a row with error e is e H e', where H is the second moment of its inputs. This is GPTQ
(Frantar et al., 2022) in its LDLQ form (Chee et al., 2023), which needs one Cholesky factor and no
inverse, followed by coordinate descent on the same loss.
"""

import torch
from torch import Tensor

from quant_pipeline.calibration.column_loop import sweep
from quant_pipeline.calibration.methods import Method
from quant_pipeline.calibration.scales import block_scales
from quant_pipeline.formats import Format
from quant_pipeline.formats.rounding import round_to_grid
from quant_pipeline.models.arithmetic import linear


def solve(
    weight: Tensor, hessian: Tensor | None, format: Format, method: Method
) -> tuple[Tensor, Tensor | None]:
    """Codes and block scales for [batch, row, column] weights within the format's reach."""
    if hessian is None or not method.compensate:
        scales = block_scales(weight, format) if format.block else None
        return round_to_grid(weight / _each_weight(scales, weight), format.element), scales

    # The busiest inputs go first, while the most columns remain to absorb their errors. Blocks
    # stay where they are, so the order is never exported.
    order = hessian.diagonal(dim1=1, dim2=2).argsort(descending=True, stable=True)
    restore = order.argsort()
    hessian = _take(_take(hessian, order).mT, order)
    factor = torch.linalg.cholesky_ex(hessian.flip(1, 2)).L.flip(1, 2)
    pivots = factor.diagonal(dim1=1, dim2=2)

    # A column's rounding error costs its pivot squared: the rest of it is compensated.
    importance = pivots.square().gather(1, restore) if method.search_scales else None
    scales = block_scales(weight, format, importance) if format.block else None
    steps = _take(_each_weight(scales, weight).mT, order)
    wanted = _take(weight.mT, order)

    values = sweep(wanted, wanted, steps, (factor / pivots[:, None]).mT, format.element)
    if method.descent_sweeps:
        coupling = hessian / hessian.diagonal(dim1=1, dim2=2)[..., None]
        for _ in range(method.descent_sweeps):
            optimum = values + linear(coupling, (wanted - values).mT)
            values = sweep(optimum, values, steps, coupling, format.element)
    codes = round_to_grid(values / steps, format.element)
    return _take(codes, restore).mT, scales


def damped(hessian: Tensor, share: float) -> Tensor:
    """Trust correlations a little less than the sample does, and make the matrix invertible."""
    hessian = hessian.clone()
    diagonal = hessian.diagonal(dim1=-2, dim2=-1)
    diagonal += max(share, 0.003) * (diagonal + diagonal.median(-1, keepdim=True).values) / 2
    diagonal += 1e-6 * diagonal.mean(-1, keepdim=True)
    # An input that was always zero: any weight will do, so the nearest is kept.
    diagonal += diagonal == 0
    return hessian


def _each_weight(scales: Tensor | None, weight: Tensor) -> Tensor:
    if scales is None:
        return torch.ones_like(weight)
    return scales.repeat_interleave(weight.shape[-1] // scales.shape[-1], -1)


def _take(matrices: Tensor, order: Tensor) -> Tensor:
    """Each matrix's rows, in its own order."""
    batch = torch.arange(len(order), device=order.device)[:, None]
    return matrices.contiguous()[batch, order]
