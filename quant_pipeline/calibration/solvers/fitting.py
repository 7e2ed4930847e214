"""Run the method's solver on one fused matrix, or on a batch of equal-sized experts."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quant_pipeline.calibration.methods import Method
from quant_pipeline.calibration.solvers.block_gptq import (
    BlockFactors,
    block_gptq,
    factorize_blocks,
    suits_blocks,
)
from quant_pipeline.calibration.solvers.gptq import Factors, damped, factorize, gptq
from quant_pipeline.calibration.solvers.two_sided import OutputFisher, quantize_in_turns
from quant_pipeline.devices.copies import to_host
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import Format, e4m3
from quant_pipeline.formats.fused import require_kernels
from quant_pipeline.formats.packing import pack_codes, pack_scales
from quant_pipeline.formats.rounding import round_to_nearest, static_input_scale, with_whole_blocks
from quant_pipeline.formats.scheme import Quantizer
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.inventory import Linear
from quant_pipeline.runtime.memory import how_many
from quant_pipeline.runtime.ranks import ranks
from quant_pipeline.runtime.rtn import global_scales

# Extra damping to try, as a share of the diagonal, if a Hessian's Cholesky factorization fails.
EXTRA_DAMPING = (0.0, 0.1, 1.0)
# At its peak, the solver holds this many float32 copies of the rows that it is given.
SOLVER_COPIES = 10
# Each slice of rows costs a loop over all columns. Beyond this many slices, running out of memory
# is preferred to running so slowly.
MAX_ROW_SLICES = 8

AnyFactors = Factors | BlockFactors

logger = logging.getLogger(__name__)


def fit(
    groups: list[list[Linear]],
    weight: Tensor,
    hessian: Tensor | None,
    input_amax: Tensor | None,
    format: Format,
    method: Method,
    fisher: OutputFisher | None = None,
) -> dict[str, QuantizedWeight]:
    """Quantize a batch of matrices, and return the codes of each linear layer by name.

    `weight[i]` stacks the rows of all of `groups[i]`, whose input Hessian is `hessian[i]`. Each
    rank quantizes a share of the rows, and every rank gets all the codes, packed in host memory.
    """
    quantizer, rows = format.weights, [linear.rows for linear in groups[0]]
    if any(count % (quantizer.block[0] or 1) for count in rows):
        parts = [with_whole_blocks(part, quantizer) for part in weight.split(rows, 1)]
        weight, rows = torch.cat(parts, 1), [part.shape[1] for part in parts]
        del parts
    tensor_scales = global_scales(groups[0], weight.split(rows, 1), quantizer)
    if tensor_scales:
        weight = torch.cat(
            [p / s for p, s in zip(weight.split(rows, 1), tensor_scales, strict=True)], 1
        )
        tensor_scales = [scales.cpu() for scales in tensor_scales]
    factors = (
        _factors(groups, hessian, quantizer, method)
        if hessian is not None and method.compensate
        else None
    )
    quantize_rows = partial(_quantize_on_ranks, factors=factors, quantizer=quantizer, method=method)
    codes, scales = (
        quantize_in_turns(weight, fisher, quantize_rows) if fisher else quantize_rows(weight)
    )
    codes = to_host(pack_codes(codes, quantizer.element))
    scales = to_host(pack_scales(scales, quantizer)) if quantizer.scale_type else None
    scale_rows = [quantizer.scale_grid(count, 1)[0] for count in rows]
    input_scale = static_input_scale(
        input_amax if input_amax is None else input_amax.cpu(), format.calibrated_inputs
    )
    return {
        linear.name: QuantizedWeight(
            format,
            codes[i].split(rows)[j][: linear.rows],
            None if scales is None else scales[i].split(scale_rows)[j],
            tensor_scales[j][i, 0, 0] if tensor_scales else None,
            input_scale,
        )
        for i, group in enumerate(groups)
        for j, linear in enumerate(group)
    }


def _quantize_on_ranks(
    weight: Tensor, factors: AnyFactors | None, quantizer: Quantizer, method: Method
) -> tuple[Tensor, Any]:
    rows = weight.shape[1]
    rank_rows = weight[:, ranks().share(rows, quantizer.block[0] or 1)]
    pieces = [*_quantize_slices(rank_rows, factors, quantizer, method)]
    codes = ranks().join([part for part, _ in pieces], 1, rows)
    if not quantizer.scale_type:
        return codes, None
    return codes, ranks().join([part for _, part in pieces], 1, quantizer.scale_grid(rows, 1)[0])


def _quantize_slices(
    weight: Tensor, factors: AnyFactors | None, quantizer: Quantizer, method: Method
) -> Iterator[tuple[Tensor, Any]]:
    """Yield E4M3 codes and any block scales, for as many rows at a time as fit in memory."""
    block = quantizer.block[0] or 1
    block_elements = block * weight.shape[0] * weight.shape[2]
    max_blocks = max(1, weight.shape[1] // block)
    if factors is None and weight.is_cpu:  # Small slices stay in the CPU cache throughout RTN.
        max_blocks = max(1, e4m3.CPU_CHUNK // block_elements)
    affordable = how_many(4 * SOLVER_COPIES * block_elements, max_blocks, weight.device)
    rows = block * max(affordable, max_blocks // MAX_ROW_SLICES)
    for first in range(0, weight.shape[1], rows):
        piece = weight[:, first : first + rows].float()
        values, scales = _solve(piece, factors, quantizer, method)
        yield e4m3.encode(values), scales


def _solve(
    weight: Tensor, factors: AnyFactors | None, quantizer: Quantizer, method: Method
) -> tuple[Tensor, Tensor | None]:
    if isinstance(factors, BlockFactors):
        return block_gptq(weight, factors, quantizer)
    return (
        gptq(weight, factors, quantizer, method) if factors else round_to_nearest(weight, quantizer)
    )


def _factors(
    groups: list[list[Linear]], hessian: Tensor, quantizer: Quantizer, method: Method
) -> AnyFactors:
    require_kernels(hessian.device)
    by_blocks = method.dynamic_groups and suits_blocks(quantizer)
    failed, attempt = None, hessian
    for share in EXTRA_DAMPING:
        if failed is not None:
            # Only the Hessians that failed are damped, so that no expert depends on its batch.
            attempt = torch.where(failed[:, None, None], damped(hessian, share), attempt)
        factors = factorize_blocks(attempt, quantizer) if by_blocks else factorize(attempt, method)
        failed = factors.failed
        if not failed.any():
            return factors
        del factors
        name = groups[int(failed.int().argmax())][0].name
        logger.warning("The Hessian of %s could not be factored, and needs more damping.", name)
    raise Refusal(
        f"The Hessian of {name} has no Cholesky factor, however it is damped.",
        "Use --method rtn, which needs none.",
    )
