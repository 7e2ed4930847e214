"""Block Hadamard rotation, which spreads an outlier over its block."""

from functools import cache

import numpy as np
import torch
from torch import Tensor


@cache
def hadamard(size: int, device: torch.device) -> Tensor:
    """Sylvester's matrix, normalized. It is symmetric and its own inverse."""
    # By NumPy, so that what is cached has values even if the estimator was the first to ask.
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return torch.from_numpy(matrix / np.float32(size**0.5)).to(device)


def rotate(x: Tensor, size: int | None) -> Tensor:
    """Rotate each block of the last axis. rotate(x) @ rotate(w).T equals x @ w.T."""
    if size is None:
        return x
    return (x.float().reshape(-1, size) @ hadamard(size, x.device)).view(x.shape).to(x.dtype)
