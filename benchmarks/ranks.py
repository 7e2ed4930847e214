"""Measure the speed-up of calibrating on several ranks, and whether the result is as good.

python -m benchmarks.ranks MODEL DEVICES --calibration FILE [any other options of `run`]

Each rank has one CPU thread. Nothing else should be running.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.process import measure
from benchmarks.protocol import Protocol


def run(model: str, devices: str, options: list[str]) -> tuple[float, float, float]:
    """Return the seconds of calibration, the seconds of the whole run, and the KL."""
    line = [sys.executable, "-m", "quant_pipeline", "run", model, "--device", devices, "--json"]
    protocol = Protocol(model, "", "", device=devices, threads=len(devices.split(",")))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        usage = measure(line + options, protocol, folder, QUANT_PIPELINE_HOME=str(folder / "home"))
        if usage["exit_status"]:
            raise SystemExit((folder / "stderr").read_text())
        result = json.loads((folder / "stdout").read_text())
    return result["seconds"]["calibrated_model"], usage["wall_seconds"], result["kl"]


def main(model: str, devices: str, *options: str) -> None:
    print("| Devices | Calibration, s | Speed-up | Whole run, s | KL |")
    baseline = None
    for used in (devices.split(",")[0], devices):
        seconds, whole, kl = run(model, used, list(options))
        baseline = baseline or seconds
        print(
            f"| `{used}` | {seconds:.0f} | {baseline / seconds:.2f} | {whole:.0f} | {kl:.4f} |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
