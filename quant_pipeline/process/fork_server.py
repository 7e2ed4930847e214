"""Start a process that has imported torch and transformers, and fork clean workers from it."""

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection


class ForkServer:
    """The process that fork_server_main.py runs in. It ends when this process does."""

    def __init__(self) -> None:
        self.requests, theirs = socket.socketpair()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the server)
        variables = {
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "TQDM_DISABLE": "1",
            "TRANSFORMERS_VERBOSITY": "warning",
            # Otherwise asking whether there is a GPU starts CUDA, which a fork can't inherit.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        }
        with theirs:
            self.process = subprocess.Popen(
                # -P keeps the current folder's modules from shadowing the libraries.
                [sys.executable, "-P", "-u", "-m", "quant_pipeline.process.fork_server_main"],
                stdin=theirs.fileno(),
                stdout=self.log,
                stderr=self.log,
                env=os.environ | variables,
                start_new_session=True,
            )
        atexit.register(self.stop)

    def fork(self, entry: str, output: int) -> Connection:
        """A new process calls `module:function` with the other end, and prints to `output`."""
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(BrokenPipeError):
            socket.send_fds(self.requests, [entry.encode()], [theirs.fileno(), output])
        return Connection(ours.detach())

    def stop(self) -> None:
        self.requests.close()
        self.process.kill()
        self.process.wait()
        self.log.close()


_server: ForkServer | None = None


def warm_up() -> ForkServer:
    """Start the imports now, so that they overlap whatever the caller does next."""
    global _server
    if _server is None or _server.process.poll() is not None:
        _server = ForkServer()
    return _server
