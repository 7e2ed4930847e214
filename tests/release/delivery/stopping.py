"""Stops a copy at a chosen step. It imports little, because its process forks for every step."""

import itertools
import os
import signal
import sys

from quant_pipeline.fs import swap
from quant_pipeline.release.delivery.folder import copy_release
from tests.release.delivery.helpers import SENDER


def is_stopped(release, out, can_exchange, stop, step):
    """Copies in a child process, which gets the signal before its `step`th change to the disk."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] != 0
    steps = itertools.count()

    def count(event, arguments):
        if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") and next(steps) == step:
            if stop == signal.SIGINT:
                raise KeyboardInterrupt
            os.kill(os.getpid(), stop)

    try:
        if not can_exchange:
            swap._exchange = lambda *_: False
        sys.addaudithook(count)
        copy_release(release, out, SENDER)
        os._exit(0)
    finally:
        os._exit(1)
