"""Show progress bars with the remaining time on standard error."""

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


# The file in which the innermost loop records its progress. It is a file so that a rank, which is
# another process, can write it too.
note_file: ContextVar[Path | None] = ContextVar("note_file", default=None)
# What the loops are working on, if it is not the user's model.
subject: ContextVar[str | None] = ContextVar("subject", default=None)


def track(
    steps: Iterable[T],
    description: str,
    total: int | None = None,
    unit: str = "steps",
    earlier: int = 0,
) -> Iterator[T]:
    """Iterate with a progress bar, which is drawn only on a terminal and erased at the end.

    `earlier` is the number of steps that came before these, as in a resumed run.
    """
    total, started = earlier + len(steps) if isinstance(steps, Sized) else total, time.time()
    description += f" ({subject.get()})" if subject.get() else ""
    bar = tqdm(
        steps, description, total, leave=False, disable=None, bar_format=BAR, initial=earlier
    )
    try:
        for done, step in enumerate(bar):
            _note([description, earlier, earlier + done, total, unit, started, time.time()])
            yield step
    finally:
        _note(None)


def _note(state: object) -> None:
    if file := note_file.get():
        with suppress(OSError):
            file.write_text(json.dumps(state))


def noted_progress(file: Path) -> tuple[str, str] | None:
    """Return the running loop's description and a sentence on its progress.

    Returns None between loops, or if the file is only half written.
    """
    try:
        description, earlier, done, total, unit, started, noted = json.loads(file.read_text())
    except (OSError, ValueError, TypeError):
        return None
    if done == earlier or not total:
        return f"{description} starts", f"{description}: {done} of {total or 'some'} {unit} done."
    remaining = (noted - started) / (done - earlier) * (total - done) - (time.time() - noted)
    return (
        description,
        f"{description}: {done} of {total} {unit} done, about {duration(remaining)} left.",
    )


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def announce(format: str, step: str, state: str) -> None:
    """Log one line of a run's progress."""
    logging.getLogger(__name__).info("%-9s %-23s %s", format, step, state)


@contextmanager
def transient_library_bars() -> Iterator[None]:
    """Make transformers' progress bars vanish when done, like ours. Imports transformers."""
    from transformers.utils.logging import set_tqdm_hook

    overrides = {"leave": False, "disable": None, "delay": 1}
    previous = set_tqdm_hook(lambda bar, args, options: bar(*args, **options | overrides))
    try:
        yield
    finally:
        set_tqdm_hook(previous)


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


@contextmanager
def show_progress() -> Iterator[None]:
    """Print the package's log messages above any progress bars."""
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
