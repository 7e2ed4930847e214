"""Makes this process send itself SIGKILL in the middle of a stage."""

import os
import signal
import threading
import time

from quant_pipeline.calibration import calibrate
from quant_pipeline.store.artifacts import Store


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_once_written(folder):
    while not any(names for _, _, names in os.walk(folder)):
        time.sleep(0.001)
    die()


def fatally(stage, make):
    def make_and_die(folder):
        if stage == "calibration":
            write = calibrate.write_layer
            calibrate.write_layer = lambda *arguments: die(write(*arguments))
        else:
            threading.Thread(target=die_once_written, args=[folder]).start()
        die(make(folder))

    return make_and_die


def die_in(fatal_stage):
    build = Store.build

    def build_or_die(store, stage, identity, make, *more, **options):
        make = fatally(stage, make) if stage == fatal_stage else make
        return build(store, stage, identity, make, *more, **options)

    Store.build = build_or_die
