"""Run housekeeping in a background thread during a long step."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)


@contextmanager
def repeating(chore: Callable[[], object], seconds: float, name: str) -> Iterator[None]:
    """Call `chore` every `seconds` during the block. Its failures are logged and never raised."""
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            try:
                chore()
            except Exception as error:
                logger.warning("%s failed, and will be tried again: %s", name, error)

    thread = threading.Thread(target=repeat, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
