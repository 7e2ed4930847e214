"""Copies between the host and a GPU, through pinned buffers that torch's allocator reuses."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Below this many bytes, latency dominates the time of a copy.
WORTH_PINNING = 1 << 16


def to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Copy a tensor to the device asynchronously. The GPU finishes the copy before any use."""
    if not tensor.is_cpu or torch.device(device).type == "cpu" or tensor.nbytes < WORTH_PINNING:
        return tensor.to(device)
    return (tensor if tensor.is_pinned() else pinned(tensor)).to(device, non_blocking=True)


def stack_on(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Stack host tensors on the device, with a single asynchronous copy."""
    first = tensors[0]
    if device.type == "cpu":
        return torch.stack([*tensors]) if len(tensors) > 1 else first[None]
    buffer = torch.empty(len(tensors), *first.shape, dtype=first.dtype, pin_memory=True)
    return torch.stack([*tensors], out=buffer).to(device, non_blocking=True)


def to_host(tensor: Tensor) -> Tensor:
    return tensor.cpu() if tensor.is_cpu or tensor.nbytes < WORTH_PINNING else pinned(tensor)


def pinned(tensor: Tensor) -> Tensor:
    """Copy a tensor to pinned host memory, which a GPU can access at full bus speed."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
