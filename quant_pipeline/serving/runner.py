"""Start an engine's server or probe under a watchdog, wait for it, and stop it."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2

from quant_pipeline.errors import Refusal
from quant_pipeline.process import watchdog
from quant_pipeline.serving.logs import EngineFailure, read_log

HOST = "127.0.0.1"
# Large models load, compile kernels and capture CUDA graphs before they answer.
START_TIMEOUT_SECONDS = 1800
START_TIMEOUT_VARIABLE = "QUANT_PIPELINE_START_TIMEOUT"
REQUEST_TIMEOUT_SECONDS = 600
PROBE_RESULT = "probe result:"


@dataclass(frozen=True)
class RunningServer:
    port: int
    log: Path

    def post(self, path: str, body: dict[str, Any], timeout: float | None = None) -> Any:
        try:
            reply = self._request("POST", path, body, timeout or REQUEST_TIMEOUT_SECONDS)
        except httpx2.RequestError as error:
            raise self.failure(f"a request to {path} failed ({error!r})") from None
        if reply.status_code == 200:
            with contextlib.suppress(ValueError):
                return reply.json()
        answer = f"status {reply.status_code} and {reply.content[:300]!r}"
        raise self.failure(f"{path} answered with {answer}")

    def get(self, path: str) -> str:
        try:
            return self._request("GET", path, None, REQUEST_TIMEOUT_SECONDS).text
        except httpx2.RequestError as error:
            raise self.failure(f"a request to {path} failed ({error!r})") from None

    def is_ready(self) -> bool:
        try:
            return self._request("GET", "/health", None, timeout=10).status_code == 200
        except httpx2.RequestError:
            return False

    @contextlib.contextmanager
    def expecting_usual_answers(self) -> Iterator[None]:
        """Turn errors from parsing a malformed response into an `EngineFailure`."""
        try:
            yield
        except (LookupError, TypeError, ValueError) as error:
            raise self.failure(f"its answer was not in the expected form ({error!r})") from None

    def failure(self, what: str) -> EngineFailure:
        return EngineFailure(what, read_log(self.log))

    def _request(self, method: str, path: str, body: Any, timeout: float) -> httpx2.Response:
        url = f"http://{HOST}:{self.port}{path}"
        # The environment may name a proxy, which must not get loopback traffic. Plain HTTP needs
        # no certificates, and loading them for every poll would take a quarter of a core.
        return httpx2.request(
            method, url, json=body, timeout=timeout, trust_env=False, verify=False
        )


def start_timeout() -> float:
    text = os.environ.get(START_TIMEOUT_VARIABLE, "").strip() or str(START_TIMEOUT_SECONDS)
    if not text.isdecimal() or not int(text):
        raise Refusal(
            f"{START_TIMEOUT_VARIABLE} is {text!r}.",
            "Set it to a whole number of seconds, such as 3600.",
        )
    return int(text)


@contextlib.contextmanager
def run_server(
    command: Sequence[str], log: Path, timeout: float | None = None
) -> Iterator[RunningServer]:
    """Start `command --host H --port P` on a free loopback port, and wait for /health."""
    timeout = timeout or start_timeout()
    with socket.create_server((HOST, 0)) as free:
        server = RunningServer(free.getsockname()[1], log)
    with _watched([*command, "--host", HOST, "--port", str(server.port)], log) as process:
        deadline = time.monotonic() + timeout
        while not server.is_ready():
            if process.poll() is not None:
                raise server.failure(f"its server exited with status {process.returncode}")
            if time.monotonic() > deadline:
                raise server.failure(f"its server was not ready after {timeout:g} s")
            time.sleep(0.25)
        yield server


def run_probe(command: Sequence[str], log: Path, timeout: float | None = None) -> Any:
    """Run a command to completion, and return the JSON that it prints after PROBE_RESULT."""
    timeout = timeout or start_timeout()
    with _watched(command, log) as process:
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise EngineFailure(f"its probe ran for over {timeout:g} s", read_log(log)) from None
    for line in read_log(log).splitlines():
        if line.startswith(PROBE_RESULT):
            with contextlib.suppress(ValueError):
                return json.loads(line.removeprefix(PROBE_RESULT))
    raise EngineFailure(f"its probe exited with status {status} and no result", read_log(log))


@contextlib.contextmanager
def _watched(command: Sequence[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Run a command under the watchdog, which stops it when this block or this process ends."""
    guard = [sys.executable, "-P", watchdog.__file__]
    with log.open("wb") as output:
        # In its own session, the watchdog survives a signal to the pipeline's process group.
        process = subprocess.Popen(
            [*guard, *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        process.communicate()  # Closes the watchdog's stdin, and waits for it to clean up.
