"""How fast this machine does a run's arithmetic."""

import time

import torch

from quant_pipeline.models.arithmetic import linear

SIZE = {"cpu": 1024, "cuda": 8192}
# The share of a run that goes to matrix products at full speed. The rest is rounding, solving
# column by column and reading files.
EFFICIENCY = 0.4
START_SECONDS = 30


def run_seconds(operations: float, device_kind: str) -> float:
    return START_SECONDS + operations / (EFFICIENCY * _operations_a_second(device_kind))


def _operations_a_second(device_kind: str) -> float:
    size = SIZE[device_kind]
    matrix = torch.ones(size, size, device=device_kind)

    def seconds() -> float:
        start = time.perf_counter()
        linear(matrix, matrix)[0, 0].item()  # Reading a value waits for a GPU to finish.
        return time.perf_counter() - start

    return 2 * size**3 / min(seconds() for _ in range(5))
