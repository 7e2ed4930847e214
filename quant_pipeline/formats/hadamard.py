"""Block Hadamard rotation, which spreads an outlier over its block."""

from functools import cache

import numpy as np
import torch
from torch import Tensor


@cache
def hadamard(size: int, device: torch.device) -> Tensor:
    """Return the normalized Sylvester Hadamard matrix, which is symmetric and its own inverse."""
    # Build it with NumPy, so that the cached matrix has real values even if the first caller is the
    # estimator, which replaces torch's operators.
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return torch.from_numpy(matrix / np.float32(size**0.5)).to(device)


def rotate(x: Tensor, size: int | None) -> Tensor:
    """Rotate each block of the last axis. rotate(x) @ rotate(w).T equals x @ w.T."""
    if size is None:
        return x
    return (x.float().reshape(-1, size) @ hadamard(size, x.device)).view(x.shape).to(x.dtype)
