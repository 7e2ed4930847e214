"""List the machine's GPUs, and lease them to one step at a time."""

import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import takewhile
from pathlib import Path
from typing import Any

import pynvml
from filelock import FileLock, Timeout

from quant_pipeline.devices.attempts import release_cached_memory
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.schema.device_names import parse_devices

logger = logging.getLogger(__name__)

# The errors that NVML gives on a machine without an NVIDIA GPU.
NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


@dataclass(frozen=True)
class Gpu:
    device: str
    uuid: str
    name: str
    total_bytes: int
    free_bytes: int
    # The compute capability, such as "9.0", if the driver reports it.
    capability: str | None = None


def visible_gpus() -> list[Gpu]:
    """Return the GPUs that torch will see, reading them from the driver without starting CUDA."""
    return [] if _torch_lacks_cuda() else _nvml_gpus()


def refuse_unusable_gpus(device: str) -> None:
    """Refuse `--device auto` if the machine has an unusable GPU, rather than use the CPU."""
    if device != "auto" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    on_cpu = "or use --device cpu, which by default calibrates on far less data."
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value in NO_DRIVER:
            return
        raise Unavailable(
            f"NVIDIA's driver is installed, but doesn't work ({error}).",
            f"Repair it until `nvidia-smi` lists the GPUs, {on_cpu}",
        ) from None
    if _torch_lacks_cuda() and (gpus := _nvml_gpus()):
        raise Unavailable(
            f"This machine has a GPU ({gpus[0].name}), but torch is built without CUDA.",
            f"Install a CUDA build of torch, {on_cpu}",
        )


def _torch_lacks_cuda() -> bool:
    return version("torch").endswith("+cpu")


def _nvml_gpus() -> list[Gpu]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    # By default CUDA numbers the fastest GPU first, whereas NVML numbers them in bus order.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    return [_describe(index, handle) for index, handle in enumerate(_visible_handles())]


def _visible_handles() -> list[Any]:
    handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return handles
    named = (_named_handle(name.strip(), handles) for name in visible.split(","))
    # As CUDA does, stop at the first entry that names no GPU.
    return list(takewhile(lambda handle: handle is not None, named))


def _named_handle(name: str, handles: list[Any]) -> Any:
    if name.isdecimal():
        return handles[int(name)] if int(name) < len(handles) else None
    if name.startswith("GPU-"):
        return next((h for h in handles if pynvml.nvmlDeviceGetUUID(h).startswith(name)), None)
    with suppress(pynvml.NVMLError):
        return pynvml.nvmlDeviceGetHandleByUUID(name) if name.startswith("MIG-") else None
    return None


def _describe(index: int, handle: Any) -> Gpu:
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    capability = None
    with suppress(pynvml.NVMLError):
        capability = "{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(handle))
    return Gpu(f"cuda:{index}", uuid, name, memory.total, memory.free, capability)


def allowed_gpus(device: str) -> list[Gpu]:
    """Return the GPUs that `device` allows, named ones first. An empty list means the CPU.

    A single `cuda:N` also allows the GPUs numbered after it, which a server may need for --tp.
    """
    names = parse_devices(device)
    gpus = [] if names[0] == "cpu" else visible_gpus()
    numbers = [int(name.partition(":")[2]) for name in names if ":" in name]
    needed = 1 if names == ["all"] else max(numbers, default=-1) + 1
    if needed > len(gpus):
        raise Refusal(
            f"--device {device} was asked for, but {len(gpus)} GPUs are visible to torch.",
            "Check CUDA_VISIBLE_DEVICES and torch's build, or use --device cpu.",
        )
    return [gpus[n] for n in numbers] if len(numbers) > 1 else gpus[max(numbers, default=0) :]


def device_names(device: str) -> list[str]:
    """Return one device name for each rank that shares the work."""
    if device == "all":
        return [gpu.device for gpu in allowed_gpus(device)]
    return parse_devices(device)


def device_kind(device: str) -> str:
    return "cuda" if allowed_gpus(device) else "cpu"


def gpu_name(device: str) -> str | None:
    return next((gpu.name for gpu in allowed_gpus(device)), None)


def device_models(device: str) -> list[str]:
    """Return the GPU models that a lease on `device` could get, or `["cpu"]`."""
    gpus = allowed_gpus(device)
    is_single = ":" in device and "," not in device
    return sorted({gpu.name for gpu in (gpus[:1] if is_single else gpus)}) or ["cpu"]


@contextmanager
def lease_devices(
    device: str = "auto", count: int = 1, memory: int = 0, wait_seconds: float = 6 * 3600
) -> Iterator[list[str]]:
    """Hold `count` GPUs that each have `memory` bytes free, or yield CPUs if there are none.

    A lease is a file lock, which the kernel frees however its holder ends.
    """
    deadline = time.monotonic() + wait_seconds
    announced = False
    while gpus := allowed_gpus(device):
        if ":" in device and "," not in device:
            gpus = gpus[:count]
        requirement = f"{count} GPU(s) with {memory / 2**30:.1f} GiB free"
        if sum(gpu.total_bytes >= memory for gpu in gpus) < count:
            sizes = ", ".join(f"{gpu.total_bytes / 2**30:.0f} GiB" for gpu in gpus)
            raise Refusal(
                f"This step needs {requirement}, and may use GPUs of {sizes}.",
                "Check --tp, --device and CUDA_VISIBLE_DEVICES, or use a larger machine.",
            )
        # Lease all or none, because two steps that each held some of the GPUs would deadlock.
        with ExitStack() as locks:
            leased = _lock_some([gpu for gpu in gpus if gpu.free_bytes >= memory], count, locks)
            if len(leased) == count:
                locks.callback(release_cached_memory)
                yield leased
                return
        if time.monotonic() >= deadline:
            raise Unavailable(
                f"Gave up waiting for {requirement}.", "See `nvidia-smi`, and run again."
            )
        if not announced:
            logger.warning("Waiting for %s.", requirement)
            announced = True
        time.sleep(1)
    yield ["cpu"] * min(count, len(device_names(device)))


def _lock_some(gpus: list[Gpu], count: int, locks: ExitStack) -> list[str]:
    leased: list[str] = []
    for gpu in gpus:
        # The lock is outside the home folder, because every instance on the machine shares its
        # GPUs.
        path = Path(tempfile.gettempdir(), f"quant-pipeline-{gpu.uuid.replace('/', '-')}.lock")
        if len(leased) < count:
            with suppress(Timeout):
                locks.enter_context(FileLock(path, mode=0o666, blocking=False))
                leased.append(gpu.device)
    return leased
