"""Writes a long step's progress to the run's log, which can't show a progress bar."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from quant_pipeline.process.context import set_to
from quant_pipeline.process.periodic import repeating
from quant_pipeline.process.progress import duration, note_file, noted_progress

POLL_SECONDS, LOG_SECONDS = 1, 20


@contextmanager
def logging_progress(log: Callable[[str], object]) -> Iterator[None]:
    """Log a line when the activity changes, and every LOG_SECONDS while it stays the same."""
    started = logged_at = time.monotonic()
    last_activity = ""

    def poll() -> None:
        nonlocal logged_at, last_activity
        now = time.monotonic()
        activity, line = noted_progress(file) or (
            last_activity,
            f"Working, for {duration(now - started)}.",
        )
        if activity != last_activity or now - logged_at >= LOG_SECONDS:
            logged_at, last_activity = now, activity
            log(line)

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "progress")
        with set_to(note_file, file), repeating(poll, POLL_SECONDS, "Logging progress"):
            yield
