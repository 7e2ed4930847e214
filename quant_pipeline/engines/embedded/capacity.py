"""Whether the embedded engine can hold a model. `plan` asks too, so this imports no torch."""

from contextlib import suppress
from pathlib import Path

import psutil

from quant_pipeline.devices import visible_gpus

# The engine unpacks every weight to the source dtype. Beside it, the pipeline holds the
# embeddings, the head and a few sequences' logits.
OVERHEAD_RATIO = 1.25
WORKING_BYTES = {"cpu": 2 * 2**30, "cuda": 10 * 2**30}


def host_memory() -> int:
    """The machine's memory, or its container's limit."""
    limits = [psutil.virtual_memory().total]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)


def embedded_engine_holds(source_bytes: int, device: str) -> bool:
    """It goes by total memory, so that the verdict doesn't depend on what else is running."""
    gpus = [] if device == "cpu" else visible_gpus()
    gpu = next((gpu for gpu in gpus if gpu.device == device), gpus[0] if gpus else None)
    memory = gpu.total_bytes if gpu else host_memory()
    return OVERHEAD_RATIO * source_bytes + WORKING_BYTES["cuda" if gpu else "cpu"] <= memory
