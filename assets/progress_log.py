"""Puts a long step's progress in the run's log, where no bar can be drawn."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from quant_pipeline.context import set_to
from quant_pipeline.process.periodic import repeating
from quant_pipeline.progress import duration, note_file, noted_progress

LOOK_SECONDS, SAY_SECONDS = 1, 20


@contextmanager
def logging_progress(log: Callable[[str], object]) -> Iterator[None]:
    started = said = time.monotonic()
    last = ""

    def look() -> None:
        nonlocal said, last
        now = time.monotonic()
        activity, line = noted_progress(file) or (last, f"Working, for {duration(now - started)}.")
        if activity != last or now - said >= SAY_SECONDS:
            said, last = now, activity
            log(line)

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "progress")
        with set_to(note_file, file), repeating(look, LOOK_SECONDS, "Logging progress"):
            yield
