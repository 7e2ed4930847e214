"""Launch the Triton kernels that replace the solvers' functions of the same names."""

import math

from torch import Tensor

from quant_pipeline.formats.fused import Launch, launch
from quant_pipeline.formats.launchers import (
    DIVIDING,
    ROUNDING,
    grid_of,
    power_of_two,
    scale_rule,
    tile_of,
)
from quant_pipeline.formats.scheme import Element, Quantizer

KERNELS = "quant_pipeline.calibration.solvers.triton_kernels"
# The rows that one program takes through a lazy batch.
ROWS = 32


def search_scales(
    blocks: Tensor, quantizer: Quantizer, importance: Tensor, multiples: tuple[float, ...]
) -> Tensor:
    out, size = blocks.new_empty(blocks.shape[:-1]), blocks.shape[-1]
    count, (per_program, width) = out.numel(), tile_of(size)
    instructions = blocks.numel() * len(multiples) * (DIVIDING + ROUNDING + 10)
    launch(
        Launch(f"{KERNELS}:search_scales_kernel", (math.ceil(count / per_program),), instructions),
        *(blocks.contiguous(), importance.contiguous(), out),
        *(count, size, out.shape[2], count // len(out), multiples, grid_of(quantizer.element)),
        *(scale_rule(quantizer), quantizer.scale_type, per_program, width),
    )
    return out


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
    matrices, columns, rows = values.shape
    programs = math.ceil(rows / ROWS), matrices
    # Every step selects its column from the whole tile, and then updates the whole tile.
    instructions = values.numel() * (4 * columns + 4 * (DIVIDING + ROUNDING))
    launch(
        Launch(f"{KERNELS}:quantize_batch_kernel", programs, instructions, columns),
        *(values, errors, start, anchor, scales, carried.contiguous(), feedback),
        *(*feedback.stride(), columns, rows, _matrix_stride(values, errors, start, anchor, scales)),
        *(grid_of(element), power_of_two(columns), ROWS),
    )


def requantize_blocks(
    values: Tensor,
    errors: Tensor,
    scales: Tensor,
    target: Tensor,
    steps: Tensor,
    pull: Tensor,
    factor: Tensor,
    quantizer: Quantizer,
    multiples: tuple[float, ...],
    may_stay: bool,
) -> None:
    matrices, blocks, size, rows = values.shape
    tile = power_of_two(blocks), power_of_two(size), power_of_two(len(multiples))
    # One warp reduces without shared memory, but has too few registers for a longer block.
    warps = 1 if size <= 16 else min(8, tile[1] // 8)
    # Every step passes over the tile of candidates, and all threads then reduce and round. Every
    # weight also pulls on each column of the batch.
    each_step = 4 * tile[1] * tile[2] + 32 * warps * (2 * DIVIDING + ROUNDING + 50)
    work = values.numel() * (each_step + 4 * blocks * size), blocks * (size + 4 + blocks // 2)
    launch(
        Launch(f"{KERNELS}:requantize_blocks_kernel", (rows, matrices), *work, warps),
        *(values, errors, scales, target, steps.contiguous()),
        *(pull, *pull.stride(), factor, *factor.stride()),
        *(blocks, size, rows, _matrix_stride(values, errors, target), _matrix_stride(scales)),
        # Triton would compile the kernel again for an integer that is 1, but not for a float.
        *(float(may_stay), multiples, grid_of(quantizer.element), scale_rule(quantizer)),
        *(quantizer.scale_type, *tile),
    )


def _matrix_stride(first: Tensor, *others: Tensor) -> int:
    """Return the stride between matrices, for like slices of the columns of contiguous stacks."""
    assert first.is_contiguous() or first[0].is_contiguous()
    assert len(first) == 1 or all(other.stride(0) == first.stride(0) for other in others)
    return first.stride(0)
