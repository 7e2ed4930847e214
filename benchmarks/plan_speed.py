"""Time `quant-pipeline plan` on large models' configs, as a multiple of its time on a small model.

python -m benchmarks.plan_speed FOLDER... [--cpu-seconds] [OPTIONS OF PLAN]

Each FOLDER holds a config.json, or folders that do. The exit status is 1 if a limit is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.gpu.models import llama, write_config

# SmolLM2-135M's dimensions.
SMALL = llama(576, 1536, 9, 3, 49152) | {"num_hidden_layers": 30}
# The limits on the time until the layers are printed and until the end, as multiples of the small
# model's whole time.
LAYERS_LIMIT, WHOLE_LIMIT = 3, 6
HEADER = """| Config | Outcome | Layers, s | Ratio | Whole, s | Ratio |
| --- | --- | --- | --- | --- | --- |"""


class Timing(NamedTuple):
    outcome: str
    # If the request is refused before its layers are printed, this is the time of the refusal.
    layers: float
    whole: float


def time_plan(folder: Path, options: list[str], in_cpu_seconds: bool) -> Timing:
    """Run the command with an empty store, and note when the table of layers appears."""
    command = [sys.executable, "-m", "quant_pipeline", "plan", str(folder.resolve()), *options]
    with tempfile.TemporaryDirectory() as home, Path(home, "stderr").open("w") as stderr:
        variables = os.environ | {"QUANT_PIPELINE_HOME": home}
        started, layers, lines = time.perf_counter(), None, []
        process = psutil.Popen(
            command, env=variables, stdout=subprocess.PIPE, stderr=stderr, text=True
        )
        for line in process.stdout:
            lines.append(line.split())
            if layers is None and lines[-1][-1:] == ["becomes"]:
                spent = process.cpu_times()
                layers = sum(spent[:4]) if in_cpu_seconds else time.perf_counter() - started
        _, status, usage = os.wait4(process.pid, 0)
    whole = usage.ru_utime + usage.ru_stime if in_cpu_seconds else time.perf_counter() - started
    passed = "estimated" if any(line[:1] == ["memory"] for line in lines) else "no estimate"
    outcome = {0: passed, 2: "refused"}.get(os.waitstatus_to_exitcode(status), "failed")
    return Timing(outcome, layers or whole, whole)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--cpu-seconds", action="store_true", help="For a machine that is busy.")
    args, options = parser.parse_known_args()
    configs = [file.parent for top in args.folders for file in sorted(top.rglob("config.json"))]
    if not configs:
        parser.error("There is no config.json in these folders.")
    with tempfile.TemporaryDirectory() as folder:
        small = time_plan(write_config(SMALL, Path(folder)), [], args.cpu_seconds)
    if small.outcome != "estimated":
        sys.exit(f"The small model's outcome is `{small.outcome}`, so there is no baseline.")
    print(f"A small model takes {small.whole:.0f} seconds.\n\n{HEADER}", flush=True)
    missed = False
    for config in configs:
        outcome, layers, whole = time_plan(config, options, args.cpu_seconds)
        times = (f"{seconds:.0f} | {seconds / small.whole:.1f}" for seconds in (layers, whole))
        print(f"| {config.name} | {outcome} | {' | '.join(times)} |", flush=True)
        missed |= layers > LAYERS_LIMIT * small.whole or whole > WHOLE_LIMIT * small.whole
        missed |= outcome == "failed"
    sys.exit(missed)


if __name__ == "__main__":
    main()
