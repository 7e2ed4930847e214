"""Progress bars with the time left, on standard error."""

import json
import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

BAR = "{desc}: {percentage:3.0f}%|{bar:30}| {n_fmt}/{total_fmt}, {remaining} left"


# Where the innermost loop says how far it is. A file, since a rank is another process.
note_file: ContextVar[Path | None] = ContextVar("note_file", default=None)


def track(
    steps: Iterable[T], description: str, total: int | None = None, unit: str = "steps"
) -> Iterator[T]:
    """Draws only on a terminal, and leaves nothing behind."""
    total, started = len(steps) if isinstance(steps, Sized) else total, time.time()
    bar = tqdm(steps, description, total, leave=False, disable=None, bar_format=BAR)
    try:
        for done, step in enumerate(bar):
            _note([description, done, total, unit, started, time.time()])
            yield step
    finally:
        _note(None)


def _note(state: object) -> None:
    if file := note_file.get():
        with suppress(OSError):
            file.write_text(json.dumps(state))


def noted_progress(file: Path) -> tuple[str, str] | None:
    """What is under way, and how far it is. None between loops, or in the middle of a note."""
    try:
        description, done, total, unit, started, noted = json.loads(file.read_text())
    except (OSError, ValueError, TypeError):
        return None
    if not (done and total):
        return f"{description} starts", f"{description}: {done} of {total or 'some'} {unit} done."
    left = (noted - started) / done * (total - done) - (time.time() - noted)
    return (
        description,
        f"{description}: {done} of {total} {unit} done, about {duration(left)} left.",
    )


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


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
