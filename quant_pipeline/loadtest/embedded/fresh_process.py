"""The pipeline's end of the embedded engine: start a fresh process, and call into it."""

import atexit
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch

from quant_pipeline.loadtest.logs import EngineFailure, read_log

# For one call. Loading a model that fills a GPU takes minutes, never this long.
TIMEOUT_SECONDS = 3600
ENGINE_ENTRY = "quant_pipeline.loadtest.embedded.worker:answer_calls"


class Spawner:
    """The process that spawner.py runs in. It ends when this process does."""

    def __init__(self) -> None:
        self.requests, theirs = socket.socketpair()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the spawner)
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
                [sys.executable, "-P", "-u", "-m", "quant_pipeline.loadtest.embedded.spawner"],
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


_spawner: Spawner | None = None


def warm_up() -> Spawner:
    """Start the imports now, so that they overlap whatever the caller does next."""
    global _spawner
    if _spawner is None or _spawner.process.poll() is not None:
        _spawner = Spawner()
    return _spawner


class FreshProcess:
    """Calls the methods of worker.Worker. Arguments and results are JSON."""

    def __init__(self, connection: Connection, log: Path) -> None:
        self.connection = connection
        self.log = log

    def call(self, method: str, **arguments: Any) -> Any:
        with contextlib.suppress(OSError):  # A dead process is reported below.
            self.connection.send_bytes(json.dumps([method, arguments]).encode())
        reply = json.loads(self._receive())
        if "error" in reply:
            raise EngineFailure(reply["error"], read_log(self.log))
        return reply["result"]

    def logits(self, tokens: torch.Tensor) -> torch.Tensor:
        """One sequence's logits, [length, vocabulary], in the engine's own dtype."""
        dtype, length, vocabulary = self.call("forward", tokens=tokens.tolist())
        logits = torch.empty(length, vocabulary, dtype=getattr(torch, dtype))
        for row in logits.view(torch.uint8).numpy():
            row.data[:] = self._receive()
        return logits

    def _receive(self) -> bytes:
        if not self.connection.poll(TIMEOUT_SECONDS):
            raise EngineFailure(f"no answer in {TIMEOUT_SECONDS} s", read_log(self.log))
        try:
            return self.connection.recv_bytes()
        except (EOFError, OSError):
            raise EngineFailure("its process died", read_log(self.log)) from None


@contextlib.contextmanager
def fresh_process(log: Path) -> Iterator[FreshProcess]:
    spawner = warm_up()
    with log.open("wb") as output:
        connection = spawner.fork(ENGINE_ENTRY, output.fileno())
    with connection:
        process = FreshProcess(connection, log)
        try:
            child = psutil.Process(process.call("start", threads=torch.get_num_threads()))
        except EngineFailure:
            # No checkpoint has been opened yet, so the fault is the installation's.
            spawner.log.seek(0)
            said = spawner.log.read().decode(errors="replace")
            raise RuntimeError(f"The embedded engine did not start:\n{said}") from None
        try:
            yield process
        finally:
            # Wait, so that the next engine finds the GPU's memory free.
            with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                child.kill()
                child.wait(timeout=60)
