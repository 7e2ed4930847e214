"""How much is processed at once, and where activations wait between layers."""

import tempfile

import numpy as np
import torch
from torch import Tensor

from quant_pipeline.devices import memory

# A CPU is quickest on batches that stay in its caches, and a GPU on ones that fill it.
BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
# The share of a memory that must stay free for one layer's weights, Hessians and temporaries.
RESERVE = 0.5


def batch_size(length: int, device: torch.device) -> int:
    """Sequences in a batch. It ignores free memory, so that a rerun gives the same bytes."""
    return memory.batch_size(max(1, BATCH_TOKENS[device.type] // length))


def has_room(size: int, device: torch.device) -> bool:
    if device.type == "cuda":
        # By what this process holds: the driver counts torch's cache of freed blocks as used.
        total = torch.cuda.get_device_properties(device).total_memory
        return torch.cuda.memory_allocated(device) + size < (1 - RESERVE) * total
    total, free = memory.device_memory("cpu")
    return free - size > RESERVE * total


def keep(tensor: Tensor) -> Tensor:
    """The tensor, left on its device if there is room, else in host memory, else on disk."""
    if tensor.requires_grad or has_room(tensor.nbytes, tensor.device):
        return tensor
    if has_room(tensor.nbytes, torch.device("cpu")):
        return tensor.cpu()
    # The file has no name, so its space comes back with the tensor, even after `kill -9`.
    with tempfile.TemporaryFile() as file:
        file.write(tensor.cpu().contiguous().view(torch.uint8).numpy().data)
        file.flush()
        mapped = np.memmap(file, dtype=np.uint8, mode="r+")
    return torch.from_numpy(mapped).view(tensor.dtype).view(tensor.shape)
