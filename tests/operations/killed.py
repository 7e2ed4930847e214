"""`killed.py STAGE ARGUMENTS...` runs the command line, and sends it SIGKILL in mid-stage."""

import os
import signal
import sys
import threading
import time

from quant_pipeline.cli.main import main
from quant_pipeline.store.artifacts import Store

fatal_stage = sys.argv.pop(1)
build = Store.build


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_once_written(folder):
    while not any(names for _, _, names in os.walk(folder)):
        time.sleep(0.001)
    die()


def fatally(make):
    def make_and_die(folder):
        if fatal_stage == "calibration":
            from quant_pipeline.calibration import calibrate

            write = calibrate.write_layer
            calibrate.write_layer = lambda *arguments: die(write(*arguments))
        else:
            threading.Thread(target=die_once_written, args=[folder]).start()
        die(make(folder))

    return make_and_die


def build_or_die(store, stage, identity, make, *more, **options):
    make = fatally(make) if stage == fatal_stage else make
    return build(store, stage, identity, make, *more, **options)


Store.build = build_or_die
main()
