"""`torch.cuda`: its initialization, the current device, memory and generators."""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from tests.standin_gpu import ledger

# The key of pinned host memory, among the GPUs' numbers.
HOST = None


def start():
    machine = ledger.machine
    machine.started = machine.started or (os.getpid(), ledger.place())
    if not is_initialized():
        ledger.fault(f"Cannot re-initialize CUDA in forked subprocess, after {machine.started[1]}")


def is_initialized():
    return ledger.machine.started is not None and ledger.machine.started[0] == os.getpid()


def is_available():
    if os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") != "1":
        start()
    return True


def current():
    """A new thread starts on GPU 0, whatever its parent's current device is."""
    return getattr(ledger.machine.thread, "gpu", 0)


def number(device=None):
    """Return the GPU that an argument names. Asking initializes CUDA."""
    start()
    if not (device is None or isinstance(device, int)):
        if torch.device(device).type != "cuda":
            ledger.fault(f"Expected a cuda device, but got: {device}", ValueError)
        device = torch.device(device).index
    if (device or 0) >= ledger.machine.gpus:
        ledger.fault("CUDA error: invalid device ordinal")
    return current() if device is None else device


def set_device(device):
    if not (isinstance(device, int) and device < 0):
        ledger.machine.thread.gpu = number(device)


@contextmanager
def using(device):
    before = current()
    set_device(device)
    try:
        yield
    finally:
        ledger.machine.thread.gpu = before


def properties(device=None):
    number(device)
    major, minor = ledger.machine.major_minor
    return SimpleNamespace(
        name="Stand-in GPU",
        major=major,
        minor=minor,
        total_memory=ledger.machine.memory,
        multi_processor_count=132,
    )


def reset_peak(device=None):
    ledger.machine.peak[number(device)] = allocated(device)


def allocated(device=None):
    return ledger.machine.allocated[number(device)]


def reserved(device=None):
    return ledger.machine.reserved[number(device)]


def memory_info(device=None):
    return ledger.machine.memory - reserved(device), ledger.machine.memory


def empty_cache():
    for gpu in range(ledger.machine.gpus):
        ledger.machine.reserved[gpu] = ledger.machine.allocated[gpu]


def empty_host_cache():
    ledger.machine.reserved[HOST] = ledger.machine.allocated[HOST]


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    @property
    def device(self):
        return self._device


def patches():
    shared = {
        "is_available": is_available,
        "device_count": lambda: ledger.machine.gpus,
        "empty_cache": empty_cache,
        "memory_allocated": allocated,
        "memory_reserved": reserved,
        "max_memory_allocated": lambda device=None: ledger.machine.peak[number(device)],
        "reset_peak_memory_stats": reset_peak,
    }
    cuda = {
        "init": start,
        "is_initialized": is_initialized,
        "current_device": number,
        "set_device": set_device,
        "device": using,
        "get_device_properties": properties,
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: False,
        "mem_get_info": memory_info,
    }
    accelerator = {
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        "current_device_index": number,
        "set_device_index": set_device,
        "device_index": lambda index: using(-1 if index is None else index),
        "get_memory_info": memory_info,
    }
    yield from ((torch.cuda, *patch) for patch in (shared | cuda).items())
    yield from ((torch.accelerator, *patch) for patch in (shared | accelerator).items())
    yield torch._C, "_host_emptyCache", empty_host_cache
    yield torch, "Generator", Generator
