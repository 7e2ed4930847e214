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
    """A handle on the process that runs fork_server_main.py, which ends when this process does."""

    def __init__(self) -> None:
        self.requests, child_end = socket.socketpair()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the server)
        variables = {
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "TQDM_DISABLE": "1",
            "TRANSFORMERS_VERBOSITY": "warning",
            # Otherwise checking for a GPU initializes CUDA, which a forked process can't use.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        }
        with child_end:
            self.process = subprocess.Popen(
                # -P keeps the current folder's modules from shadowing the libraries.
                [sys.executable, "-P", "-u", "-m", "quant_pipeline.process.fork_server_main"],
                stdin=child_end.fileno(),
                stdout=self.log,
                stderr=self.log,
                env=os.environ | variables,
                start_new_session=True,
            )
        atexit.register(self.stop)

    def fork(self, entry: str, output: int) -> Connection:
        """Fork a process that calls `entry` with a connection, and return that connection's other
        end.

        `entry` is written `module:function`. The process prints to the file descriptor `output`.
        """
        parent_end, child_end = socket.socketpair()
        with child_end, contextlib.suppress(BrokenPipeError):
            socket.send_fds(self.requests, [entry.encode()], [child_end.fileno(), output])
        return Connection(parent_end.detach())

    def stop(self) -> None:
        self.requests.close()
        self.process.kill()
        self.process.wait()
        self.log.close()


_server: ForkServer | None = None


def warm_up() -> ForkServer:
    """Start the fork server if needed. Calling this early overlaps its imports with other work."""
    global _server
    if _server is None or _server.process.poll() is not None:
        _server = ForkServer()
    return _server
