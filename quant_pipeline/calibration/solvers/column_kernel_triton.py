"""`gptq.quantize_block` as one GPU kernel. Each Triton program handles a few rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS = 32


def quantize_block_with_triton(
    targets: Tensor, anchor: Tensor, scales: Tensor, feedback: Tensor, grid: list[float]
) -> None:
    batches, columns, rows = targets.shape
    launch = quantize_block_kernel[triton.cdiv(rows, ROWS), batches]
    with torch.cuda.device(targets.get_device()):
        launch(
            targets,
            anchor,
            scales,
            feedback,
            columns,
            rows,
            *grid,
            triton.next_power_of_2(columns),
            ROWS,
        )


@triton.jit
def quantize_block_kernel(  # type: ignore[no-untyped-def]
    targets, anchor, scales, feedback, columns: tl.constexpr, rows,
    lowest, highest, min_normal, spacing, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    first = tl.program_id(1) * columns
    inside = (column[:, None] < columns) & (row[None, :] < rows)
    tile = tl.load(targets + (first + column[:, None]) * rows + row[None, :], inside, 0.0)
    for j in range(columns):
        place = (first + j) * rows + row
        scale = tl.load(scales + place, row < rows, 1.0)
        target = tl.sum(tl.where(column[:, None] == j, tile, 0.0), 0)
        scaled = tl.minimum(tl.maximum(target / scale, lowest), highest)
        octave = (scaled.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        step = tl.maximum(octave, min_normal) * spacing
        below = tl.floor(scaled / step)
        rest = scaled / step - below
        up = (rest > 0.5) | ((rest == 0.5) & (below.to(tl.int32) % 2 != 0))  # Ties go to even.
        value = tl.where(up, below + 1, below) * step * scale
        tl.store(targets + place, value, row < rows)
        error = tl.load(anchor + place, row < rows, 0.0) - value
        shares = tl.load(feedback + (first + column) * columns + j, column < columns, 0.0)
        tile += shares[:, None] * error[None, :]
