"""Measure this machine's matrix product and elementwise throughput."""

import time
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from quant_pipeline.preflight.estimator.machines import Machine
from quant_pipeline.runtime.arithmetic import linear

SIZE_ON_CPU, SIZE_ON_GPU = 1024, 8192


def with_measured_rates(machine: Machine, device: str) -> Machine:
    size = SIZE_ON_GPU if machine.is_gpu else SIZE_ON_CPU
    wide = torch.ones(size, size, device=device)
    half, pair = wide.bfloat16(), torch.stack([wide, wide])
    return replace(
        machine,
        float32=2 * size**3 / _seconds(lambda: linear(wide, wide)),
        bfloat16=2 * size**3 / _seconds(lambda: linear(half, half)),
        # Three tensors are read, and two written.
        elementwise=5 * pair.nbytes / _seconds(lambda: pair * pair.flip(0)),
    )


def _seconds(work: Callable[[], Tensor]) -> float:
    def once() -> float:
        start = time.perf_counter()
        work().flatten()[0].item()  # Reading a value waits for a GPU to finish.
        return time.perf_counter() - start

    return min(once() for _ in range(4))
