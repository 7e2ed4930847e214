"""Rounding with a Hessian on each side of a matrix, after YAQA (Tseng et al., 2025).

An error E costs the whole model about trace(F E H E'), with H from the inputs and F the Fisher
matrix of the outputs. GPTQ takes F for the identity. Here the rows are rounded in turns, the
costliest first, and each turn makes up for the errors of the earlier ones, as GPTQ's columns do.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from quant_pipeline.calibration.passes.output_fisher import OutputFisher
from quant_pipeline.calibration.solvers.gptq import reordered
from quant_pipeline.formats import e4m3
from quant_pipeline.formats.rounding import scale_blocks_

# Each takes a loop over the columns. Twice as many gain next to nothing.
TURNS = 16

# From [1, row, column] weights to their E4M3 codes and the scales of each row's blocks.
RoundRows = Callable[[Tensor], tuple[Tensor, Tensor]]


def round_in_turns(
    weight: Tensor, fisher: OutputFisher, round_rows: RoundRows
) -> tuple[Tensor, Tensor]:
    order = fisher.blocks.diagonal(dim1=1, dim2=2).argsort(descending=True, stable=True)
    rows = fisher.rows.gather(1, order)
    # F = U U', with U upper triangular. Without a factor, no row makes up for another.
    factor, failed = torch.linalg.cholesky_ex(reordered(fisher.blocks, order.flip(1)))
    identity = torch.eye(rows.shape[1], device=weight.device)
    factor = torch.where(failed[:, None, None] > 0, identity, factor.flip(1, 2))

    # [block, row, column]. A row holds its weights until its turn, and then its errors.
    errors, size = weight[0, rows], -(-rows.shape[1] // TURNS)
    places, rounded = [], []
    for first in range(0, rows.shape[1], size):
        turn = slice(first, first + size)
        feedback = torch.linalg.solve_triangular(
            factor[:, turn, turn].mT, factor[:, :first, turn].mT, upper=False
        )
        wanted = errors[:, turn] + feedback @ errors[:, :first]
        codes, scales = round_rows(wanted.flatten(0, 1)[None])
        errors[:, turn] -= scale_blocks_(e4m3.decode(codes), scales).reshape(wanted.shape)
        places.append(rows[:, turn].flatten())
        rounded.append((codes.view(torch.uint8), scales))
    back = torch.cat(places).argsort()
    codes, scales = (torch.cat(parts, 1)[:, back] for parts in zip(*rounded, strict=True))
    return codes.view(torch.float8_e4m3fn), scales
