"""The client of the embedded engine: start a fresh process, and call its `Worker`."""

import contextlib
import json
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch

from quant_pipeline.process.fork_server import warm_up
from quant_pipeline.serving.logs import EngineFailure, read_log

# The limit for one call. Even loading a model that fills a GPU takes only minutes.
TIMEOUT_SECONDS = 3600
ENGINE_ENTRY = "quant_pipeline.serving.embedded.worker:answer_calls"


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
        """Return one sequence's logits, [length, vocabulary], in the engine's own dtype."""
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
    fork_server = warm_up()
    with log.open("wb") as output:
        connection = fork_server.fork(ENGINE_ENTRY, output.fileno())
    with connection:
        process = FreshProcess(connection, log)
        try:
            child = psutil.Process(process.call("start", threads=torch.get_num_threads()))
        except EngineFailure:
            # No checkpoint has been opened yet, so the installation must be at fault.
            fork_server.log.seek(0)
            output_text = fork_server.log.read().decode(errors="replace") + read_log(log)
            raise RuntimeError(f"The embedded engine did not start:\n{output_text}") from None
        try:
            yield process
        finally:
            # Wait, so that the next engine finds the GPU's memory free.
            with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                child.kill()
                child.wait(timeout=60)
