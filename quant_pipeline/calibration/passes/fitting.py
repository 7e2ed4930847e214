"""Quantizing linears that share an input as one matrix, and equal-sized experts as one batch."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quant_pipeline.calibration.methods import Method
from quant_pipeline.calibration.passes.output_fisher import OutputFisher
from quant_pipeline.calibration.solvers.block_gptq import (
    BlockFactors,
    block_gptq,
    factorize_blocks,
    suits_blocks,
)
from quant_pipeline.calibration.solvers.gptq import Factors, damped, factorize, gptq
from quant_pipeline.calibration.solvers.two_sided import round_in_turns
from quant_pipeline.devices.copies import to_host
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import Format, e4m3
from quant_pipeline.formats.rounding import round_to_nearest, static_input_scale
from quant_pipeline.formats.scheme import Quantizer
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.inventory import Linear
from quant_pipeline.runtime.memory import how_many
from quant_pipeline.runtime.ranks import ranks
from quant_pipeline.runtime.rtn import global_scales

# Shares of the diagonal to add to a Hessian that rounding has left without a Cholesky factor.
EXTRA_DAMPING = (0.0, 0.1, 1.0)
# The float32 copies of its rows that the solver holds at its peak.
SOLVER_COPIES = 10
# Each piece of a matrix takes a loop over its columns, so it is better to run out than to crawl.
MOST_PIECES = 8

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
    """`weight[i]` holds the rows of all of `groups[i]`, whose inputs have `hessian[i]`.

    The ranks each round some rows, and all get every code, in host memory. `fisher` is for a
    single matrix.
    """
    quantizer, rows = format.weights, [linear.rows for linear in groups[0]]
    whole = global_scales(groups[0], weight.split(rows, 1), quantizer)
    if whole:
        weight = torch.cat([p / s for p, s in zip(weight.split(rows, 1), whole, strict=True)], 1)
        whole = [scales.cpu() for scales in whole]
    factors = (
        _factors(groups, hessian, quantizer, method)
        if hessian is not None and method.compensate
        else None
    )
    round_rows = partial(_round_on_ranks, factors=factors, quantizer=quantizer, method=method)
    codes, scales = round_in_turns(weight, fisher, round_rows) if fisher else round_rows(weight)
    codes, scales = to_host(codes), to_host(scales) if quantizer.scale_type else None
    scale_rows = [quantizer.scale_grid(count, 1)[0] for count in rows]
    input_scale = static_input_scale(
        input_amax if input_amax is None else input_amax.cpu(), format.calibrated_inputs
    )
    return {
        linear.name: QuantizedWeight(
            format,
            codes[i].split(rows)[j],
            None if scales is None else scales[i].split(scale_rows)[j],
            whole[j][i, 0, 0] if whole else None,
            input_scale,
        )
        for i, group in enumerate(groups)
        for j, linear in enumerate(group)
    }


def _round_on_ranks(
    weight: Tensor, factors: AnyFactors | None, quantizer: Quantizer, method: Method
) -> tuple[Tensor, Any]:
    rows = weight.shape[1]
    own = weight[:, ranks().share(rows, quantizer.block[0] or 1)]
    pieces = [*_round_rows(own, factors, quantizer, method)]
    codes = ranks().join([one for one, _ in pieces], 1, rows)
    if not quantizer.scale_type:
        return codes, None
    return codes, ranks().join([one for _, one in pieces], 1, quantizer.scale_grid(rows, 1)[0])


def _round_rows(
    weight: Tensor, factors: AnyFactors | None, quantizer: Quantizer, method: Method
) -> Iterator[tuple[Tensor, Any]]:
    """E4M3 codes and any block scales, for as many rows at a time as there is memory for."""
    block = quantizer.block[0] or 1
    in_a_block = block * weight.shape[0] * weight.shape[2]
    most = max(1, weight.shape[1] // block)
    if factors is None and weight.is_cpu:  # So few stay in the cache from first step to last.
        most = max(1, e4m3.CPU_CHUNK // in_a_block)
    fitting = how_many(4 * SOLVER_COPIES * in_a_block, most, weight.device)
    rows = block * max(fitting, most // MOST_PIECES)
    for first in range(0, weight.shape[1], rows):
        piece = weight[:, first : first + rows].float()
        values, scales = _round(piece, factors, quantizer, method)
        yield e4m3.encode(values), scales


def _round(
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
    by_blocks = method.scales_on_arrival and suits_blocks(quantizer)
    for share in EXTRA_DAMPING:
        own = damped(hessian, share) if share else hessian
        factors = factorize_blocks(own, quantizer) if by_blocks else factorize(own, method)
        if not factors.failed.any():
            return factors
        name = groups[int(factors.failed.argmax())][0].name
        logger.warning("The Hessian of %s could not be factored, and needs more damping.", name)
    raise Refusal(
        f"The Hessian of {name} has no Cholesky factor, however it is damped.",
        "Use --method rtn, which needs none.",
    )
