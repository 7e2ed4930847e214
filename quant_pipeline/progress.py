"""Progress bars with the time left, on standard error."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def track(steps: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    yield from tqdm(steps, desc=description, total=total, leave=False, disable=None)
