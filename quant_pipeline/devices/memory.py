"""How much memory a device has, and what to do when a step runs out of it."""

import logging
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

from quant_pipeline.devices.faults import describe, is_out_of_memory
from quant_pipeline.devices.gpus import allowed_gpus, release_cached_memory
from quant_pipeline.errors import Unavailable

T = TypeVar("T")
logger = logging.getLogger(__name__)

# A container's limit and its statistics, in version 2 of control groups and in version 1.
CGROUPS = (
    ("/sys/fs/cgroup/memory.max", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "total_rss"),
)


class Memory(NamedTuple):
    total: int
    free: int


def device_memory(device: str) -> Memory:
    """Of the largest GPU that `device` allows, or else of the host, within a container's limit."""
    if gpus := allowed_gpus(device)[: 1 if ":" in device else None]:
        return max(Memory(gpu.total_bytes, gpu.free_bytes) for gpu in gpus)
    host = psutil.virtual_memory()
    for file, counter in CGROUPS:
        with suppress(OSError, ValueError):
            if (limit := int(Path(file).read_text())) < host.total:
                # Not the group's whole usage, whose cached files give way on demand.
                words = Path(file).with_name("memory.stat").read_text().split()
                used = int(words[words.index(counter) + 1])
                return Memory(limit, min(host.available, limit - used))
    return Memory(host.total, host.available)


@dataclass
class _Attempt:
    halvings: int
    largest_batch: int = 1


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


def batch_size(preferred: int) -> int:
    """`preferred`, halved once for each time that this step has run out of memory."""
    attempt = _attempt.get() or _Attempt(0)
    size = max(1, preferred >> attempt.halvings)
    attempt.largest_batch = max(attempt.largest_batch, size)
    return size


def retry_smaller(work: Callable[[], T]) -> T:
    """Run `work`, again with smaller batches for as long as it runs out of memory."""
    attempt = _Attempt(0)
    while True:
        token = _attempt.set(attempt)
        try:
            return work()
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(describe(error)):
                raise
            if attempt.largest_batch == 1:
                raise Unavailable(
                    "The device ran out of memory, even with the smallest batch.",
                    "Free the device or use a larger one. A shorter --length or a simpler --method "
                    "needs less, and fewer --samples do not.",
                ) from error
        finally:
            _attempt.reset(token)
        # Only here, past the handler, has the traceback let go of its tensors.
        release_cached_memory()
        logger.warning("Out of memory; trying again with half the batch.")
        attempt = _Attempt(attempt.halvings + 1)
