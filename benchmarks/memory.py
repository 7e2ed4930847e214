"""`plan`'s peak memory beside that of the real run, on the CPU.

python -m benchmarks.memory MODEL --calibration FILE [any other options of `run`]

The engine is one that isn't started, since an engine is a process of its own.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.process import measure
from benchmarks.protocol import Protocol


def command(name: str, arguments: list[str], folder: Path) -> tuple[dict, dict[str, float]]:
    """What it printed, and what it took."""
    line = [sys.executable, "-m", "quant_pipeline", name, *arguments]
    line += ["--engine", "vllm", "--device", "cpu", "--json"]
    variables = {"QUANT_PIPELINE_HOME": str(folder / "home"), "QUANT_PIPELINE_ENGINE_VLLM": ""}
    took = measure(line, Protocol(arguments[0], "", ""), folder, **variables)
    if took["exit_status"]:
        raise SystemExit((folder / "stderr").read_text())
    return json.loads((folder / "stdout").read_text()), took


def main(arguments: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        plan, _ = command("plan", arguments, Path(folder))
        result, took = command("run", arguments, Path(folder))
    estimated, peak = plan["memory_bytes"] / 1e9, took["peak_gigabytes"]
    print("| KL | Peak GB | Estimated | Ratio | CPU s | Estimated |")
    print(
        f"| {result['kl']:.3g} | {peak:.2f} | {estimated:.2f} | {estimated / peak:.2f} "
        f"| {took['cpu_seconds']:.0f} | {plan['seconds']} |"
    )


if __name__ == "__main__":
    main(sys.argv[1:])
