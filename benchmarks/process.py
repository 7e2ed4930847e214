"""Run one command, and measure it with everything that it starts."""

import os
import platform
import re
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

from benchmarks.protocol import Protocol

ROOT = Path(__file__).parent.parent


def measure(
    command: list[str], protocol: Protocol, folder: Path, **variables: str
) -> dict[str, Any]:
    """Run the command with its output in `folder`, and return its exit status and resource usage.

    Peak memory is that of its largest process.
    """
    threads = str(protocol.threads)
    variables |= dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], threads)
    variables |= {"TORCHINDUCTOR_COMPILE_THREADS": threads, "HF_HUB_DISABLE_TELEMETRY": "1"}
    if protocol.device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    start = time.perf_counter()
    with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
        process = subprocess.Popen(
            command, cwd=ROOT, env=os.environ | variables, stdout=stdout, stderr=stderr
        )
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode in (-signal.SIGINT, 128 + signal.SIGINT):
        raise KeyboardInterrupt  # This is no result, so the next command runs it again.
    return {
        "exit_status": process.returncode,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "wall_seconds": time.perf_counter() - start,
        "peak_gigabytes": usage.ru_maxrss * 1024 / 1e9,
        "processor": _processor(),
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    named = re.search(r"model name\s*: (.+)", text)
    has_bfloat16 = re.search(r"\b(avx512_|amx_)?bf16\b", text)
    return (named[1] if named else platform.machine()) + " with bfloat16" * bool(has_bfloat16)
