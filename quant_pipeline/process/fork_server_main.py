"""Imports the loader once, then forks a clean process for each socket that arrives on stdin.

Importing torch and transformers takes longer than a whole trial of a small model, and a run
makes several trials, or starts several ranks. This process never loads a model, so each fork is as
fresh as a new one. multiprocessing's own fork server would import the caller's main module again.
"""

import faulthandler
import gc
import os
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pkgutil import resolve_name

# Of a request, which names the function that the fork is to call.
MOST_BYTES = 200


def reap(*_: object) -> None:
    """Unlike ignoring SIGCHLD, waiting counts the forks' time and memory as the run's."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def main() -> None:
    # Collecting garbage while importing costs a fifth of the time, and again in every fork.
    gc.disable()
    import_module("quant_pipeline.serving.embedded.worker")

    gc.freeze()
    gc.enable()
    requests = socket.socket(fileno=sys.stdin.fileno())
    signal.signal(signal.SIGCHLD, reap)
    while (request := socket.recv_fds(requests, MOST_BYTES, 2))[1]:
        entry, (channel, log), *_ = request
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.dup2(log, sys.stdout.fileno())
            os.dup2(log, sys.stderr.fileno())
            faulthandler.enable()
            try:
                resolve_name(entry.decode())(Connection(channel))
            finally:
                os._exit(0)
        os.close(channel)
        os.close(log)
    # The pipeline has ended, perhaps by `kill -9`. This process leads its own group.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
