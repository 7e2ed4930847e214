"""How much is processed at once, and where activations wait between layers."""

import ctypes
import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from quant_pipeline.context import set_to
from quant_pipeline.devices.attempts import batch_size, current_attempt
from quant_pipeline.models.copies import pinned
from quant_pipeline.models.ranks import ranks

HOST = torch.device("cpu")
# The rest is left for fragmentation, and for the workspaces of cuBLAS, cuSOLVER and NCCL.
USABLE = 0.8
# What an attempt counts on, for each time that the step has run out of memory.
AFTER_RUNNING_OUT = 0.75
# The share of the usable memory that stays free for one batch's temporaries.
FOR_A_BATCH = 0.25
# Those temporaries, in bytes for each token and channel of the widest matrix.
BATCH_BYTES = 32
# A CPU is quickest on batches that stay in its caches, and a GPU on ones that fill it.
MOST_TOKENS_ON_CPU, MOST_TOKENS_ON_GPU = 1024, 16384

# For a device: the bytes that are free, and those that this process's tensors hold.
Meter = Callable[[torch.device], tuple[int, int]]


def measure_memory(device: torch.device) -> tuple[int, int]:
    if device.type == "cuda":
        held = torch.cuda.memory_allocated(device)
        # The driver counts torch's cache of freed blocks as used.
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - held, held
    # Here, so that the numerical core imports without psutil.
    from quant_pipeline.devices.memory import device_memory

    return device_memory("cpu").free // ranks().count, 0


_meter: ContextVar[Meter] = ContextVar("meter", default=measure_memory)


def metered_by(meter: Meter) -> AbstractContextManager[None]:
    """Decide as on another machine."""
    return set_to(_meter, meter)


def room(device: torch.device) -> int:
    """What may still be allocated, beside one batch's temporaries. It can be negative."""
    free, held = _meter.get()(device)
    usable = USABLE * AFTER_RUNNING_OUT ** current_attempt().halvings * (free + held)
    return int((1 - FOR_A_BATCH) * usable) - held


def has_room(size: int, device: torch.device) -> bool:
    return size < room(device)


def how_many(size: int, most: int, device: torch.device) -> int:
    """How many things of `size` bytes to take at once: a power of two, or `most`.

    Such coarse steps keep a rerun's bytes the same, though free memory is never quite the same.
    """
    free, held = _meter.get()(device)
    fitting = max(1, int(max(USABLE * (free + held) - held, 0) / 2 / size))
    return batch_size(most if most <= fitting else 1 << fitting.bit_length() - 1)


def sequences_in_a_batch(length: int, width: int, device: torch.device) -> int:
    """`width` is that of the layers' widest matrix."""
    most = MOST_TOKENS_ON_CPU if device.type == "cpu" else MOST_TOKENS_ON_GPU
    size = BATCH_BYTES * length * width / (2 * FOR_A_BATCH)
    return how_many(int(size), max(1, most // length), device)


def home_for(size: int, device: torch.device, reserve: int = 0) -> Callable[[Tensor], Tensor]:
    """Copies tensors to where `size` bytes of them fit: the device, else the host, else a disk."""
    if has_room(size + reserve, device):
        return lambda tensor: tensor.to(device, copy=True)
    return pinned if device != HOST and has_room(size, HOST) else _on_disk


def keep(tensor: Tensor) -> Tensor:
    """The tensor, left where it is if there is room."""
    if tensor.requires_grad or has_room(tensor.nbytes, tensor.device):
        return tensor
    return home_for(tensor.nbytes, tensor.device)(tensor)


def return_free_pages() -> None:
    """Thousands of experts' matrices riddle glibc's heap with holes, which it would keep."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _on_disk(tensor: Tensor) -> Tensor:
    # The file has no name, so its space comes back with the tensor, even after `kill -9`.
    with tempfile.TemporaryFile() as file:
        # Unlike a hole, allocated space can't turn a full disk into SIGBUS later.
        os.posix_fallocate(file.fileno(), 0, tensor.nbytes)
        mapped = np.memmap(file, dtype=np.uint8, mode="r+")
    return torch.from_numpy(mapped).view(tensor.dtype).view(tensor.shape).copy_(tensor)
