"""Runs calls in parallel until a deadline, because Dagster ends a tick after one minute."""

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
    """Return each item for which `function` finished by `deadline`, in order, with its result.

    A call that has started continues in the background, so the work of hashing a large folder
    isn't lost. Calls that haven't started are canceled.
    """
    pool = ThreadPoolExecutor(THREADS)
    futures = [pool.submit(function, item) for item in items]
    done, _ = wait(futures, timeout=max(0, deadline - time.monotonic()))
    pool.shutdown(wait=False, cancel_futures=True)
    pairs = zip(items, futures, strict=True)
    return [(item, future.result()) for item, future in pairs if future in done]
