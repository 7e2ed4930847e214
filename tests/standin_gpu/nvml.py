"""The driver's view of the GPUs, whose handles are their numbers."""

import os
from types import SimpleNamespace

import pynvml

from tests.standin_gpu import ledger

NAME = "Stand-in GPU"


def _memory(gpu):
    total, used = ledger.machine.memory, ledger.machine.reserved[gpu]
    return SimpleNamespace(total=total, used=used, free=total - used)


def _uuid(gpu):
    """Leases lock a GPU by its UUID, so tests that run side by side must not share one."""
    return f"GPU-standin-{os.getsid(0)}-{os.environ.get('PYTEST_XDIST_WORKER', '')}-{gpu}"


def patches():
    yield pynvml, "nvmlInit", lambda: None
    yield pynvml, "nvmlShutdown", lambda: None
    yield pynvml, "nvmlDeviceGetCount", lambda: ledger.machine.gpus
    yield pynvml, "nvmlDeviceGetHandleByIndex", lambda gpu: gpu
    yield pynvml, "nvmlDeviceGetMemoryInfo", _memory
    yield pynvml, "nvmlDeviceGetUUID", _uuid
    yield pynvml, "nvmlDeviceGetName", lambda gpu: NAME
    yield pynvml, "nvmlDeviceGetCudaComputeCapability", lambda gpu: ledger.machine.major_minor
