"""GPTQ (Frantar et al., 2022): round a matrix column by column, so that its output changes least.

A row with error e changes the output by e H e', where the Hessian H is X' X over the calibration
tokens. Each column's rounding error is made up for by the columns not yet rounded. In order:

1. `accumulate_hessian` sums H while the layer runs.
2. `damped` makes it invertible.
3. `factorize` sorts the columns (act order) and factors H.
4. `gptq` fixes the scales of some rows. Rows don't affect each other.
5. `quantize_columns` rounds the columns in lazy batches, and `quantize_batch` those of one batch.

This is the LDLQ form (Chee et al., 2023), which gives the same codes from one Cholesky factor
and no inverse. Tensors have a leading batch axis, so that equal-sized experts are solved at once.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from quant_pipeline.calibration.methods import Method
from quant_pipeline.calibration.solvers import launchers
from quant_pipeline.calibration.solvers.cholesky import upper_factor
from quant_pipeline.calibration.solvers.cpu_loop import column_loop
from quant_pipeline.calibration.solvers.scales import block_scales
from quant_pipeline.formats.fused import fused
from quant_pipeline.formats.repeats import shapes_decide_cost
from quant_pipeline.formats.rounding import round_to_grid, scale_blocks_
from quant_pipeline.formats.scheme import Element, Quantizer
from quant_pipeline.runtime.arithmetic import linear, wide_product

# Rows of H that are computed at a time, skipping what lies below the diagonal.
PANEL_ON_CPU, PANEL_ON_GPU = 384, 4096
# Columns in one lazy batch.
BATCH_ON_CPU, BATCH_ON_GPU = 64, 128
MIN_DAMPING = 0.003


@dataclass(frozen=True)
class Factors:
    """Everything that the solver needs from H. Matrices are in act order."""

    act_order: Tensor
    # How much of each earlier column's error a column makes up for.
    feedback: Tensor
    # What each column's rounding error costs, in the weights' own order.
    importance: Tensor
    # H with each row divided by its diagonal entry, for coordinate descent.
    coupling: Tensor | None
    # True for each H whose Cholesky factorization failed. Raising here would force a GPU sync.
    failed: Tensor


@shapes_decide_cost
def accumulate_hessian(upper: Tensor, x: Tensor) -> None:
    """Add x' x, for x [..., token, column], to the upper panels. `symmetric_` completes them."""
    channels = x.mT.contiguous().float() if x.is_cpu else x.mT
    panel = PANEL_ON_CPU if x.is_cpu else PANEL_ON_GPU
    for first in range(0, x.shape[-1], panel):
        rows, later = slice(first, first + panel), channels[..., first:, :]
        upper[..., rows, first:] += wide_product(channels[..., rows, :], later)


def symmetric_(upper: Tensor) -> Tensor:
    return upper.triu_().add_(upper.triu(1).mT)


@shapes_decide_cost
def damped(hessian: Tensor, share: float | Tensor) -> Tensor:
    """Return H with a larger diagonal, which shrinks noisy correlations and makes it invertible.

    `share` is a number, or a tensor with one for each H of a stack.
    """
    if isinstance(share, Tensor):
        share = share.clamp(min=MIN_DAMPING).float().view(*hessian.shape[:-2], 1)
    else:
        share = max(share, MIN_DAMPING)
    hessian = hessian.clone()
    diagonal = hessian.diagonal(dim1=-2, dim2=-1)
    diagonal += share * (diagonal + diagonal.median(-1, keepdim=True).values) / 2
    diagonal += 1e-6 * diagonal.mean(-1, keepdim=True)
    # An input that was always zero gets a unit diagonal, so its weights are quantized by RTN.
    diagonal += diagonal == 0
    return hessian


def factorize(hessian: Tensor, method: Method) -> Factors:
    # Act order: the columns with the largest inputs go first, while the most columns remain to
    # absorb their errors. Blocks stay in place (static groups), so the order is never exported.
    act_order = hessian.diagonal(dim1=1, dim2=2).argsort(descending=True, stable=True)

    # H = U U', with U upper triangular. Column j of U, over its pivot, is column j's feedback.
    hessian = reordered(hessian, act_order)
    factor, failed = upper_factor(hessian)
    pivots = factor.diagonal(dim1=1, dim2=2).clone()
    # A column's rounding error costs its pivot squared: the rest of it is compensated.
    importance = pivots.square().gather(1, act_order.argsort())
    coupling = None
    if method.descent_sweeps:
        coupling = hessian.div_(hessian.diagonal(dim1=1, dim2=2)[..., None].clone())
    return Factors(act_order, factor.div_(pivots[:, None]).mT, importance, coupling, failed)


@shapes_decide_cost
def gptq(
    weight: Tensor, factors: Factors, quantizer: Quantizer, method: Method
) -> tuple[Tensor, Tensor | None]:
    """Return codes and block scales for [batch, row, column] weights, already globally scaled."""
    act_order, coupling = factors.act_order, factors.coupling
    importance = factors.importance if method.search_scales else None
    scales = block_scales(weight, quantizer, importance) if quantizer.scale_type else None

    # From here on, tensors are [batch, column, row].
    steps = take_rows(scale_blocks_(torch.ones_like(weight), scales).mT, act_order)
    target = take_rows(weight.mT, act_order)
    values = quantize_columns(target, target, steps, factors.feedback, quantizer.element)

    # Beyond the paper: coordinate descent on the same loss, by the same loop.
    for _ in range(method.descent_sweeps):
        assert coupling is not None
        optimum = values + linear(coupling, (target - values).mT)
        values = quantize_columns(optimum, values, steps, coupling, quantizer.element)

    codes = round_to_grid(values / steps, quantizer.element)
    return take_rows(codes, act_order.argsort()).mT, scales


def quantize_columns(
    start: Tensor, anchor: Tensor, scales: Tensor, feedback: Tensor, element: Element
) -> Tensor:
    """For each column j in turn, and every row at once:

        value[j] = nearest(start[j] + sum(feedback[j, i] * (anchor[i] - value[i]) for i < j))

    The errors of all earlier batches reach a batch in one matrix product.
    """
    start, anchor, scales = start.contiguous(), anchor.contiguous(), scales.contiguous()
    values, errors = torch.empty_like(start), torch.empty_like(start)
    size = BATCH_ON_CPU if start.is_cpu else BATCH_ON_GPU
    batches = lazy_batches(size, feedback, values, errors, start, anchor, scales)
    for index, (rows, *batch) in enumerate(batches):
        first = index * size
        carried = linear(rows[..., :first], errors[:, :first].mT)
        quantize_batch(*batch, carried, rows[..., first : first + size], element)  # type: ignore[call-arg, arg-type]
    return values


@fused(launchers.quantize_batch)
def quantize_batch(
    values: Tensor,
    errors: Tensor,
    start: Tensor,
    anchor: Tensor,
    scales: Tensor,
    carried: Tensor,
    feedback: Tensor,
    element: Element,
) -> None:
    """Fill in one lazy batch's `values` and `errors`. `carried` comes from the earlier batches."""
    values.copy_(column_loop(start + carried, anchor, scales, feedback, element))
    errors.copy_(anchor - values)


def lazy_batches(size: int, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Split the tensors alike on their second axis. Slicing them in a loop would take longer."""
    return [*zip(*(tensor.split(size, 1) for tensor in tensors), strict=True)]


def reordered(hessian: Tensor, order: Tensor) -> Tensor:
    return take_rows(hessian, order).gather(2, order[:, None].expand_as(hessian))


def take_rows(matrices: Tensor, order: Tensor) -> Tensor:
    """Reorder the rows of each matrix in the batch by its own row of `order`."""
    batch = torch.arange(len(order), device=order.device)[:, None]
    return matrices.contiguous()[batch, order]
