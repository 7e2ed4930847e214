"""Import the slow libraries once, then fork a clean process for each request on stdin.

Importing torch and transformers takes longer than testing a small model, and a run makes several
engine tests or starts several ranks. This process never loads a model, so each fork is as fresh as
a new process. multiprocessing's own fork server would import the caller's main module again.
"""

import faulthandler
import gc
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pkgutil import resolve_name

# The size limit of a request, which names the function that the fork will call.
MAX_REQUEST_BYTES = 200
PRELOADED = (
    "torch",
    "transformers.modeling_utils",
    "compressed_tensors.quantization",
    "compressed_tensors.transform",
    # This brings the layers, processors and generation code that every architecture imports.
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.modeling_auto",
    "transformers.quantizers.quantizer_compressed_tensors",
)


def reap(*_: object) -> None:
    """Wait for finished forks. Unlike ignoring SIGCHLD, this adds their CPU time to the run's."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def main() -> None:
    # Garbage collection takes a fifth of the import time, and would run again in every fork.
    gc.disable()
    for library in PRELOADED:
        import_module(library)
    # The first call compiles the renaming patterns of every architecture, which each load needs.
    resolve_name("transformers.conversion_mapping:get_checkpoint_conversion_mapping")("llama")

    gc.freeze()
    gc.enable()
    requests = socket.socket(fileno=sys.stdin.fileno())
    signal.signal(signal.SIGCHLD, reap)
    while (request := socket.recv_fds(requests, MAX_REQUEST_BYTES, 2))[1]:
        entry, (channel, log), *_ = request
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.dup2(log, sys.stdout.fileno())
            os.dup2(log, sys.stderr.fileno())
            faulthandler.enable()
            try:
                resolve_name(entry.decode())(Connection(channel))
            except ImportError:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.close(channel)
        os.close(log)
    # The pipeline has ended, perhaps by `kill -9`. Kill this process group, and so every fork.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
