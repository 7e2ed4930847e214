"""Quantize with a Hessian on each side of the matrix, after YAQA (Tseng et al., 2025).

A weight error E costs the whole model about trace(F E H E'), where H is the input Hessian and F is
the Fisher matrix of the outputs. GPTQ assumes that F is the identity. Here the rows are quantized
in turns, the most sensitive first, and each turn compensates for the errors of the earlier turns,
as GPTQ's columns do.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from quant_pipeline.calibration.solvers.cholesky import identity_where, upper_factor
from quant_pipeline.calibration.solvers.gptq import damped, reordered
from quant_pipeline.formats.rounding import dequantize
from quant_pipeline.formats.scheme import E4M3
from quant_pipeline.models.inventory import Linear

# Each turn costs a loop over all columns. Doubling the number gains almost nothing.
TURNS = 16
# The Fisher matrix's damping, which is multiplied by the ratio of a block's rows to tokens.
DAMPING = 4.0

# Quantizes [1, row, column] weights, and returns their E4M3 codes and block scales.
QuantizeRows = Callable[[Tensor], tuple[Tensor, Tensor]]


@dataclass
class OutputFisher:
    """The block-diagonal Fisher matrix at the outputs of linear layers fitted as one matrix."""

    linears: list[Linear]
    tokens: int
    # [block, row]: the matrix rows in each block. A block takes an equal share of each linear
    # layer, so a neuron's gate and up rows share a block, as do a query and its key.
    rows: Tensor
    # [block, row, row]
    blocks: Tensor
    # The weight of each token, as a column vector, for each batch that has a gradient.
    saliency: list[Tensor] = field(default_factory=list)

    def row_weights(self) -> dict[str, Tensor]:
        """Return the weight of each row's error, as a column vector for each linear layer."""
        sizes = self.blocks.diagonal(dim1=1, dim2=2).flatten()[self.rows.flatten().argsort()].sqrt()
        parts = sizes[:, None].split([linear.rows for linear in self.linears])
        return {linear.name: part for linear, part in zip(self.linears, parts, strict=True)}

    def after_folding(self, scales: Mapping[str, Tensor]) -> "OutputFisher":
        """Return the damped Fisher matrix for outputs that these folds have divided by their
        scales.
        """
        parts = [
            scales.get(linear.name, self.blocks.new_ones(linear.rows)) for linear in self.linears
        ]
        row_scales, scarcity = torch.cat(parts)[self.rows], self.rows.shape[1] / self.tokens
        blocks = self.blocks * row_scales[:, None] * row_scales[..., None]
        return replace(self, blocks=damped(blocks, DAMPING * scarcity))


def quantize_in_turns(
    weight: Tensor, fisher: OutputFisher, quantize_rows: QuantizeRows
) -> tuple[Tensor, Tensor]:
    order = fisher.blocks.diagonal(dim1=1, dim2=2).argsort(descending=True, stable=True)
    rows = fisher.rows.gather(1, order)
    # F = U U', with U upper triangular. If the factorization fails, rows are not compensated.
    factor, failed = upper_factor(reordered(fisher.blocks, order))
    factor = identity_where(failed, factor)

    # [block, row, column]. A row holds its weights until its turn, and then its errors.
    errors, size = weight[0, rows], -(-rows.shape[1] // TURNS)
    places, results = [], []
    for first in range(0, rows.shape[1], size):
        turn = slice(first, first + size)
        feedback = torch.linalg.solve_triangular(
            factor[:, turn, turn].mT, factor[:, :first, turn].mT, upper=False
        )
        target = errors[:, turn] + feedback @ errors[:, :first]
        codes, scales = quantize_rows(target.flatten(0, 1)[None])
        errors[:, turn] -= dequantize(codes, scales, E4M3).reshape(target.shape)
        places.append(rows[:, turn].flatten())
        results.append((codes.view(torch.uint8), scales))
    inverse_order = torch.cat(places).argsort()
    codes, scales = (torch.cat(parts, 1)[:, inverse_order] for parts in zip(*results, strict=True))
    return codes.view(torch.float8_e4m3fn), scales
