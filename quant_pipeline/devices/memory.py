"""How much memory a device has."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from quant_pipeline.devices.gpus import allowed_gpus, device_names

# The file with a container's memory limit, and its counter of used memory, in cgroup v2 and v1.
CGROUPS = (
    ("/sys/fs/cgroup/memory.max", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "total_rss"),
)


class Memory(NamedTuple):
    total: int
    free: int


def device_memory(device: str) -> Memory:
    """Return the total and free memory of a device.

    For `auto` that is the largest GPU's, and for named GPUs the smallest one's. Without a GPU it is
    the host's, capped by any container's limit.
    """
    if gpus := allowed_gpus(device):
        sizes = [Memory(gpu.total_bytes, gpu.free_bytes) for gpu in gpus]
        return max(sizes) if device == "auto" else min(sizes[: len(device_names(device))])
    host = psutil.virtual_memory()
    for file, counter in CGROUPS:
        with suppress(OSError, ValueError):
            if (limit := int(Path(file).read_text())) < host.total:
                # Count only anonymous memory as used, because the page cache is freed on demand.
                words = Path(file).with_name("memory.stat").read_text().split()
                used = int(words[words.index(counter) + 1])
                return Memory(limit, min(host.available, limit - used))
    return Memory(host.total, host.available)
