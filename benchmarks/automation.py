"""Time a tick, `list` and `gc` with 100 and with 1,000 releases, and compare the two.

python -m benchmarks.automation [--sizes 100 1000]

Each model is a watched folder with a folder for its output. The times are CPU seconds in this
process, so that Python's start doesn't flatter the ratios. The exit status is 1 if a time grows
more than 1.2 times as fast as the number of releases.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy
from click.testing import CliRunner
from safetensors.numpy import save_file

from quant_pipeline.assets.automation.launching import Memory
from quant_pipeline.assets.automation.reconcile import reconcile
from quant_pipeline.assets.release_events import report_release
from quant_pipeline.cli.main import main as command_line
from quant_pipeline.hub.fetch import resolve_model
from quant_pipeline.instance import open_instance
from quant_pipeline.release.delivery.following import follow_pointer
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import Release, publish
from quant_pipeline.watch.recipes import freeze_request
from quant_pipeline.watch.survey import save_survey, update_survey
from quant_pipeline.watch.watchlist import load_watchlist

ALLOWANCE, REPEATS = 1.2, 3
FACTS: Any = {
    "bits": 8.0,
    "kl": 0.01,
    "quality": {"kl": 0.01},
    "engines": {"transformers": "ran"},
    "layouts": {"transformers": "layout"},
}


def write_model(folder: Path, seed: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    save_file({"model.norm.weight": numpy.full(4, seed, "float32")}, folder / "model.safetensors")


def fill(home: Path, models: int, releases_each: int) -> list[Release]:
    """Watch, publish and deliver the models, and return their current releases."""
    folders = [home / "models" / f"model-{number}" for number in range(models)]
    for folder in folders:
        write_model(folder, 0)
    defaults = {"format": "fp8", "device": "cpu", "output": "./served/{model}"}
    listed = {"defaults": defaults, "models": [*map(str, folders)]}
    (home / "watch.yaml").write_text(json.dumps(listed))
    store, watchlist, current = Store(), load_watchlist(), []
    for folder in folders:
        for seed in range(releases_each):
            write_model(folder, seed)
            model = resolve_model(str(folder))
            request = freeze_request(model, "fp8", {}, watchlist.entry_for(model.name, "fp8"))

            def make(out: Path, seed: int = seed) -> Outcome:
                write_model(out / "layout", seed)
                return Outcome()

            checkpoint = store.build("release", request.model_dump(), make)
            release = publish(store, request, model.revision, checkpoint, {}, FACTS)
        follow_pointer(store, release, watchlist)
        current.append(release)
    save_survey(store, update_survey(store, replace(watchlist, checks_per_tick=models), 600))
    return current


def cpu_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


def measure(models: int, releases_each: int) -> dict[str, float]:
    def tick() -> None:
        requests, _ = reconcile(instance, Store(), memory)
        assert not requests, "Everything is published, so no run is due."

    def command(*words: str) -> Callable[[], None]:
        def run() -> None:
            done = CliRunner().invoke(command_line, words, catch_exceptions=False)
            assert done.exit_code == 0, done.output

        return run

    with tempfile.TemporaryDirectory() as home:
        for name in [name for name in os.environ if name.startswith("QUANT_PIPELINE_")]:
            del os.environ[name]
        os.environ["QUANT_PIPELINE_HOME"] = home
        with open_instance() as instance:
            memory = Memory()
            for release in fill(Path(home), models, releases_each):
                report_release(instance, Store(), release, with_upstream=False)
            while len(memory.verified) < models:
                tick()
            return {
                "A tick": cpu_seconds(tick),
                "`list --history`": cpu_seconds(command("list", "--history")),
                "`gc --dry-run`": cpu_seconds(command("gc", "--dry-run", "--older-than", "0")),
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs=2, type=int, default=[100, 1000])
    few, many = parser.parse_args().sizes
    print(f"| Releases of | Work | {few:,}, s | {many:,}, s | Ratio |\n|---|---|---|---|---|")
    ratios = []
    for label, shape in {"As many models": lambda n: (n, 1), "One model": lambda n: (1, n)}.items():
        small, large = measure(*shape(few)), measure(*shape(many))
        for work in small:
            ratios.append(large[work] / small[work])
            figures = f"{small[work]:.2f} | {large[work]:.2f} | {ratios[-1]:.1f}"
            print(f"| {label} | {work} | {figures} |", flush=True)
    sys.exit(max(ratios) > ALLOWANCE * many / few)


if __name__ == "__main__":
    main()
