"""Run a Python command within its share of the time, and measure its peak memory."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Step:
    # "passed", "failed" or "out of time".
    status: str
    seconds: float
    peak_bytes: int
    output: str
    last_words: str


class Steps:
    def __init__(self, root: Path, logs: Path, home: Path, device: str, deadline: float) -> None:
        self.root, self.logs, self.home = root, logs, home
        self.device, self.deadline = device, deadline
        self.seconds = self.seconds_left

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.time()

    def run(self, name: str, arguments: list[str], share: float) -> Step:
        """Run a command for at most `share` of the whole time. Its output is kept under `name`."""
        print(f"Running {name}, with {self.seconds_left:.0f} s left.", file=sys.stderr, flush=True)
        started, idle, peak = time.time(), self._used_bytes(), 0
        due = min(self.deadline, started + share * self.seconds)
        stdout, stderr = self.logs / f"{name}.out", self.logs / f"{name}.log"
        variables = os.environ | {"QUANT_PIPELINE_HOME": str(self.home)}
        with stdout.open("w") as out, stderr.open("w") as log:
            command = [sys.executable, *arguments]
            process = subprocess.Popen(
                command, cwd=self.root, env=variables, stdout=out, stderr=log
            )
        try:
            while process.poll() is None and time.time() < due:
                peak = max(peak, self._used_bytes(process.pid) - idle)
                time.sleep(POLL_SECONDS)
            status = {0: "passed", None: "out of time"}.get(process.poll(), "failed")
        finally:
            for member in _family(process.pid) if process.poll() is None else ():
                with suppress(psutil.Error):
                    member.kill()
            process.wait()
        output, errors = stdout.read_text(errors="replace"), stderr.read_text(errors="replace")
        last_words = (errors.strip() or output.strip()).rpartition("\n")[2]
        return Step(status, time.time() - started, peak, output, last_words)

    def _used_bytes(self, pid: int | None = None) -> int:
        """Return the memory in use on the GPU or, on a CPU, by a process and its children."""
        if self.device != "cpu":
            return torch.cuda.device_memory_used(self.device)
        total = 0
        for member in _family(pid) if pid else ():
            with suppress(psutil.Error):
                total += member.memory_full_info().pss
        return total


def _family(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [parent := psutil.Process(pid), *parent.children(recursive=True)]
    return []
