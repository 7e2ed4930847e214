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
from quant_pipeline.calibration.solvers.gptq import damped, reordered, take_rows
from quant_pipeline.devices.copies import to_device
from quant_pipeline.formats.rounding import dequantize
from quant_pipeline.formats.scheme import E4M3
from quant_pipeline.models.inventory import Linear

# Each turn costs a loop over all columns. Doubling the number gains almost nothing.
TURNS = 16
# The Fisher matrix's damping, which is multiplied by the ratio of a block's rows to tokens.
DAMPING = 4.0

# Quantizes [batch, row, column] weights, and returns their E4M3 codes and block scales.
QuantizeRows = Callable[[Tensor], tuple[Tensor, Tensor]]


@dataclass
class OutputFisher:
    """The block-diagonal Fisher matrix at the outputs of linear layers fitted as one matrix.

    A group of experts has a batch of them, or shares one.
    """

    # The linear layers of each matrix, and the number of tokens that it was estimated from.
    linears: list[list[Linear]]
    tokens: list[int]
    # [block, row]: the matrix rows in each block. A block takes an equal share of each linear
    # layer, so a neuron's gate and up rows share a block, as do a query and its key.
    rows: Tensor
    # [batch, block, row, row]
    blocks: Tensor
    # The weight of each token, as a column vector, for each batch that has a gradient.
    saliency: list[Tensor] = field(default_factory=list)
    turns: int = TURNS

    def row_weights(self) -> dict[str, Tensor]:
        """Return the weight of each row's error, as a column vector for each linear layer."""
        (linears,), diagonal = self.linears, self.blocks.diagonal(dim1=2, dim2=3)
        sizes = diagonal.flatten()[self.rows.flatten().argsort()].sqrt()
        parts = sizes[:, None].split([linear.rows for linear in linears])
        return {linear.name: part for linear, part in zip(linears, parts, strict=True)}

    def after_folding(
        self, scales: Mapping[str, Tensor], damping: float = DAMPING
    ) -> "OutputFisher":
        """Return the damped Fisher matrix, for outputs that folds have divided by `scales`."""
        ones = self.blocks.new_ones(self.rows.numel())
        parts = [scales.get(one.name, ones[: one.rows]) for fused in self.linears for one in fused]
        row_scales = torch.cat(parts).view(len(self.blocks), -1)[:, self.rows]
        blocks = self.blocks * row_scales[..., None, :] * row_scales[..., None]
        count, size = self.rows.shape
        shares = torch.tensor([[damping * (size / max(1, n))] * count for n in self.tokens])
        return replace(self, blocks=damped(blocks, to_device(shares, blocks.device)))


def quantize_in_turns(
    weight: Tensor, fisher: OutputFisher, quantize_rows: QuantizeRows
) -> tuple[Tensor, Tensor]:
    order = fisher.blocks.diagonal(dim1=2, dim2=3).argsort(descending=True, stable=True)
    rows = fisher.rows.expand_as(order).gather(2, order).expand(len(weight), -1, -1)
    # F = U U', with U upper triangular. If the factorization fails, rows are not compensated.
    factor, failed = upper_factor(reordered(fisher.blocks.flatten(0, 1), order.flatten(0, 1)))
    factor = identity_where(failed, factor).view(fisher.blocks.shape)

    # [batch, block, row, column]. A row holds its weights until its turn, and then its errors.
    errors = take_rows(weight, rows.flatten(1)).unflatten(1, rows.shape[1:])
    places, results, size = [], [], -(-rows.shape[2] // fisher.turns)
    for first in range(0, rows.shape[2], size):
        turn = slice(first, first + size)
        feedback = torch.linalg.solve_triangular(
            factor[..., turn, turn].mT, factor[..., :first, turn].mT, upper=False
        )
        target = errors[:, :, turn] + feedback @ errors[:, :, :first]
        codes, scales = quantize_rows(target.flatten(1, 2))
        errors[:, :, turn] -= dequantize(codes, scales, E4M3).reshape(target.shape)
        places.append(rows[..., turn].flatten(1))
        results.append((codes.view(torch.uint8), scales))
    inverse_order = torch.cat(places, 1).argsort()
    codes, scales = (
        take_rows(torch.cat(parts, 1), inverse_order) for parts in zip(*results, strict=True)
    )
    return codes.view(torch.float8_e4m3fn), scales
