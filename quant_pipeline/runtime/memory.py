"""Choose batch sizes, and where to keep activations between layers, from the free memory."""

import ctypes
import math
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from quant_pipeline.devices.attempts import batch_size, current_attempt
from quant_pipeline.devices.copies import pinned
from quant_pipeline.formats.repeats import recall
from quant_pipeline.process.context import set_to
from quant_pipeline.runtime.ranks import ranks

HOST = torch.device("cpu")
# The usable share of memory. The rest covers fragmentation and the workspaces of cuBLAS, cuSOLVER
# and NCCL.
USABLE = 0.8
# Usable memory is multiplied by this factor for each time that the step has run out of memory.
AFTER_RUNNING_OUT = 0.75
# The share of the usable memory that stays free for one batch's temporaries.
FOR_A_BATCH = 0.25
# The size of a batch's temporaries, in bytes per token and per channel of the widest matrix.
BATCH_BYTES = 32
# A CPU is quickest on batches that stay in its caches, and a GPU on ones that fill it.
MAX_TOKENS_ON_CPU, MAX_TOKENS_ON_GPU = 1024, 16384

# Returns a device's free bytes, and the bytes that this process's tensors occupy there.
Meter = Callable[[torch.device], tuple[int, int]]


def measure_memory(device: torch.device) -> tuple[int, int]:
    if device.type == "cuda":
        allocated = torch.cuda.memory_allocated(device)
        # The driver counts torch's cache of freed blocks as used.
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(
            device
        ) - allocated, allocated
    # Imported here, so that the numerical core can be imported without psutil.
    from quant_pipeline.devices.memory import device_memory

    return device_memory("cpu").free // ranks().count, 0


_meter: ContextVar[Meter] = ContextVar("meter", default=measure_memory)


def metered_by(meter: Meter) -> AbstractContextManager[None]:
    """Take memory readings from `meter` within the block, to simulate another machine."""
    return set_to(_meter, meter)


def room(device: torch.device) -> int:
    """Return the bytes available after reserving one batch's temporaries. It can be negative."""
    free, allocated = _meter.get()(device)
    usable = USABLE * AFTER_RUNNING_OUT ** current_attempt().halvings * (free + allocated)
    return int((1 - FOR_A_BATCH) * usable) - allocated


def has_room(size: int, device: torch.device) -> bool:
    return size < room(device)


def how_many(size: int, limit: int, device: torch.device) -> int:
    """Return how many items of `size` bytes to process at once: a power of two, or `limit`.

    Coarse steps keep a rerun's output byte-identical, although free memory varies between runs.
    """
    free, allocated = _meter.get()(device)
    fitting = max(1, int(max(USABLE * (free + allocated) - allocated, 0) / 2 / size))
    return batch_size(limit if limit <= fitting else 1 << fitting.bit_length() - 1)


def capacity(device: torch.device) -> int:
    """Return the bytes that this process can have, rounded down to a power of two.

    It doesn't depend on what is allocated, so it can decide sizes that a rerun must repeat. It is
    halved for each time that the step has run out of memory.
    """
    total = max(1, sum(_meter.get()(device)))
    return 1 << total.bit_length() - 1 >> current_attempt().halvings


def sequences_in_a_batch(length: int, width: int, device: torch.device) -> int:
    """Return how many sequences fit in a batch. `width` is that of the widest weight matrix."""
    limit = MAX_TOKENS_ON_CPU if device.type == "cpu" else MAX_TOKENS_ON_GPU
    size = BATCH_BYTES * length * width / (2 * FOR_A_BATCH)
    return how_many(int(size), max(1, limit // length), device)


def home_for(size: int, device: torch.device, reserve: int = 0) -> Callable[[Tensor], Tensor]:
    """Return a function that copies tensors to where `size` bytes fit: device, host or disk."""
    if has_room(size + reserve, device):
        return lambda tensor: tensor.to(device, copy=True)
    return pinned if device != HOST and has_room(size, HOST) else _on_disk


def allocate(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    reserve: int = 0,
    max_pinned: float = math.inf,
) -> Tensor:
    """Allocate a tensor where it fits: on the device, in pinned host memory or on disk."""
    size = math.prod(shape) * dtype.itemsize
    if not size or has_room(size + reserve, device):
        return torch.empty(shape, dtype=dtype, device=device)
    if device != HOST and size <= max_pinned and has_room(size, HOST):
        return torch.empty(shape, dtype=dtype, pin_memory=True)
    return _mapped(size).view(dtype).view(shape)


def keep(tensor: Tensor) -> Tensor:
    """Keep the tensor on its device if memory allows, or else offload it to the host or disk."""
    if tensor.requires_grad or has_room(tensor.nbytes, tensor.device):
        return tensor
    return home_for(tensor.nbytes, tensor.device)(tensor)


def return_free_pages() -> None:
    """Return freed heap pages to the OS. glibc would keep the holes that expert matrices leave."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _on_disk(tensor: Tensor) -> Tensor:
    return _mapped(tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _mapped(size: int) -> Tensor:
    if estimator := recall.get():
        return estimator.spill(size)
    # The file has no name, so its space is freed with the tensor, even after `kill -9`.
    with tempfile.TemporaryFile() as file:
        # Allocate now, because writing to a sparse mapping on a full disk raises SIGBUS.
        os.posix_fallocate(file.fileno(), 0, size)
        mapped = np.memmap(file, dtype=np.uint8, mode="r+")
    return torch.from_numpy(mapped)
