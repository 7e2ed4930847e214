"""Dagster ends a tick after a minute, so a tick does what fits and leaves the rest for the next."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

THREADS = 8


def within(
    deadline: float, function: Callable[[Item], Result], items: Sequence[Item]
) -> list[tuple[Item, Result]]:
    """The items that `function` finished by `deadline`, in order, with their results.

    A call that is under way carries on, so hashing a large folder isn't lost.
    """
    pool = ThreadPoolExecutor(THREADS)
    futures = [pool.submit(function, item) for item in items]
    done, _ = wait(futures, timeout=max(0, deadline - time.monotonic()))
    pool.shutdown(wait=False, cancel_futures=True)
    pairs = zip(items, futures, strict=True)
    return [(item, future.result()) for item, future in pairs if future in done]
