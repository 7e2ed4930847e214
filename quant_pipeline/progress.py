"""Progress bars with the time left, on standard error."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

BAR = "{desc}: {percentage:3.0f}%|{bar:30}| {n_fmt}/{total_fmt}, {remaining} left"


def track(steps: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Draws only on a terminal, and leaves nothing behind."""
    yield from tqdm(steps, description, total, leave=False, disable=None, bar_format=BAR)


def announce(format: str, step: str, state: str) -> None:
    """One line of a run's progress."""
    logging.getLogger(__name__).info("%-9s %-23s %s", format, step, state)


@contextmanager
def transient_library_bars() -> Iterator[None]:
    """Make transformers' bars behave as ours do. Imports transformers."""
    from transformers.utils.logging import set_tqdm_hook

    ours = {"leave": False, "disable": None, "delay": 1}
    previous = set_tqdm_hook(lambda bar, args, options: bar(*args, **options | ours))
    try:
        yield
    finally:
        set_tqdm_hook(previous)


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


@contextmanager
def show_progress() -> Iterator[None]:
    """Print what the package logs, without tearing the bars."""
    logger, handler = logging.getLogger("quant_pipeline"), _AboveBars()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
