"""Copies between the host and a GPU, through pinned buffers that torch's allocator reuses."""

import torch
from torch import Tensor

# Below this, a copy's time is all latency.
WORTH_PINNING = 1 << 16


def to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """It doesn't wait for the copy, which the GPU orders before any use."""
    if not tensor.is_cpu or torch.device(device).type == "cpu" or tensor.nbytes < WORTH_PINNING:
        return tensor.to(device)
    return (tensor if tensor.is_pinned() else pinned(tensor)).to(device, non_blocking=True)


def to_host(tensor: Tensor) -> Tensor:
    return tensor.cpu() if tensor.is_cpu or tensor.nbytes < WORTH_PINNING else pinned(tensor)


def pinned(tensor: Tensor) -> Tensor:
    """A copy in host memory that a GPU reaches at the bus's full speed."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
