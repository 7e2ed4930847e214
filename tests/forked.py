"""Runs work in a fork of the test process, which saves the ten seconds that imports would take."""

import multiprocessing
from contextlib import contextmanager, redirect_stdout

import torch

from quant_pipeline.cli.main import main
from quant_pipeline.process.fork_server import warm_up


@contextmanager
def forked(work, output):
    """Yield a process that calls `work` and prints to the file `output`. It ends with the block."""

    def call():
        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork.
        with output.open("w") as file, redirect_stdout(file):
            work()

    process = multiprocessing.get_context("fork").Process(target=call)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def exit_code(process):
    process.join(600)
    return process.exitcode


def forked_command(words, output, prepare=lambda: None):
    """The command line in a process of its own, which first calls `prepare`."""
    fork_server = warm_up()

    def command():
        # The fork can use its parent's fork server, but can't poll a process that it didn't start.
        fork_server.process.poll = lambda: None
        prepare()
        main([str(word) for word in words])

    return forked(command, output)
