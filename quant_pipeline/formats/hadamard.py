"""Block Hadamard rotation, which spreads an outlier over its block."""

from functools import cache

import torch
from torch import Tensor


@cache
def hadamard(size: int, device: torch.device) -> Tensor:
    """Sylvester's matrix, normalized. It is symmetric and its own inverse."""
    matrix = torch.ones(1, 1, device=device)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix / size**0.5


def rotate(x: Tensor, size: int | None) -> Tensor:
    """Rotate each block of the last axis. rotate(x) @ rotate(w).T equals x @ w.T."""
    if size is None:
        return x
    return (x.float().reshape(-1, size) @ hadamard(size, x.device)).view(x.shape).to(x.dtype)
