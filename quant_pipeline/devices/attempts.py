"""Retry a step with smaller batches when it runs out of memory."""

import gc
import logging
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from quant_pipeline.devices.faults import describe, is_out_of_memory
from quant_pipeline.errors import Unavailable
from quant_pipeline.process.context import set_to

T = TypeVar("T")
logger = logging.getLogger(__name__)

NEEDING_LESS = "A shorter --length or a simpler --method needs less, and fewer --samples do not."


@dataclass
class Attempt:
    """One try at a step: how often its batches are halved, and the largest batch it has used."""

    halvings: int = 0
    largest_batch: int = 1


_attempt: ContextVar[Attempt | None] = ContextVar("attempt", default=None)


def current_attempt() -> Attempt:
    return _attempt.get() or Attempt()


def attempting(attempt: Attempt) -> AbstractContextManager[None]:
    return set_to(_attempt, attempt)


def batch_size(preferred: int) -> int:
    """Return `preferred`, halved once for each time that this step has run out of memory."""
    attempt = current_attempt()
    size = max(1, preferred >> attempt.halvings)
    attempt.largest_batch = max(attempt.largest_batch, size)
    return size


def retry_smaller(work: Callable[[], T], advice: str = NEEDING_LESS) -> T:
    """Run `work`, halving its batches and running it again whenever it runs out of memory.

    `advice` tells the user how to need less memory, if even a batch of one doesn't fit.
    """
    attempt = Attempt()
    while True:
        try:
            with attempting(attempt):
                return work()
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(describe(error)):
                raise
            if attempt.largest_batch == 1:
                raise Unavailable(
                    "The device ran out of memory, even with the smallest batch.",
                    f"Free the device or use a larger one. {advice}",
                ) from error
        # This must be outside the handler, where the traceback still holds the failed attempt's
        # tensors.
        release_cached_memory()
        logger.warning("Out of memory; trying again with half the batch.")
        attempt = Attempt(attempt.halvings + 1)


def release_cached_memory() -> None:
    """Return the GPU memory and the pinned host memory that torch has cached to the system."""
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()
