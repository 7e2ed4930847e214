"""Compare the peak memory that `quant-pipeline plan` forecasts with a real run's, on the CPU.

python -m benchmarks.memory MODEL --calibration FILE [any other options of `run`]

It names an engine that is not started, because an engine's memory is in a separate process.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.process import measure
from benchmarks.protocol import Protocol


def command(name: str, arguments: list[str], folder: Path) -> tuple[dict, dict[str, float]]:
    """Run a command of the pipeline, and return its JSON output and its resource usage."""
    line = [sys.executable, "-m", "quant_pipeline", name, *arguments]
    line += ["--engine", "vllm", "--device", "cpu", "--json"]
    variables = {"QUANT_PIPELINE_HOME": str(folder / "home"), "QUANT_PIPELINE_ENGINE_VLLM": ""}
    usage = measure(line, Protocol(arguments[0], "", ""), folder, **variables)
    if usage["exit_status"]:
        raise SystemExit((folder / "stderr").read_text())
    return json.loads((folder / "stdout").read_text()), usage


def main(arguments: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        forecast, _ = command("plan", arguments, Path(folder))
        result, usage = command("run", arguments, Path(folder))
    estimated, peak = forecast["memory_bytes"] / 1e9, usage["peak_gigabytes"]
    print("| KL | Peak GB | Estimated | Ratio | CPU s | Estimated |")
    print(
        f"| {result['kl']:.3g} | {peak:.2f} | {estimated:.2f} | {estimated / peak:.2f} "
        f"| {usage['cpu_seconds']:.0f} | {forecast['seconds']} |"
    )


if __name__ == "__main__":
    main(sys.argv[1:])
