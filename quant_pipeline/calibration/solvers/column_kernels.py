"""`gptq.quantize_block`, compiled: by Numba for a CPU, and by Triton for CUDA.

It is registered as a torch operator, so that the profiler and the estimator see it as one step.
"""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from shutil import which

import torch
from torch import Tensor

from quant_pipeline.formats.scheme import Element

OPERATOR = "quant_pipeline::quantize_block"
SCHEMA = "(Tensor(a!) targets, Tensor anchor, Tensor scales, Tensor feedback, float[] grid) -> ()"

torch.library.define(OPERATOR, SCHEMA)


@torch.library.impl(OPERATOR, "default")
def _launch(targets: Tensor, *others: object) -> None:
    # The compilers are imported on first use, because each import takes about a second.
    if targets.is_cuda:
        from quant_pipeline.calibration.solvers.column_kernel_triton import (
            quantize_block_with_triton,
        )

        quantize_block_with_triton(targets, *others)  # type: ignore[arg-type]
    elif targets.is_cpu:
        from quant_pipeline.calibration.solvers.column_kernel_numba import quantize_block_with_numba

        quantize_block_with_numba(targets, *others)  # type: ignore[arg-type]


@cache
def compiled_kernel(device: str) -> Callable[..., Tensor] | None:
    # Triton builds its launcher with a C compiler, which a slim image may lack.
    compilers = {
        "cpu": find_spec("numba"),
        "cuda": find_spec("triton") and (which("gcc") or which("clang")),
        "meta": True,
    }
    return _quantize_block if compilers.get(device) else None


def grid_of(element: Element) -> list[float]:
    return [element.lowest, element.highest, element.min_normal, 2.0**-element.mantissa]


def _quantize_block(
    targets: Tensor, anchor: Tensor, scales: Tensor, feedback: Tensor, element: Element
) -> Tensor:
    torch.ops.quant_pipeline.quantize_block(targets, anchor, scales, feedback, grid_of(element))
    return targets
