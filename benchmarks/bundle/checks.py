"""Run the GPU tests, whole runs and the GPU benchmark against a deadline, and write one report."""

import argparse
import json
import random
import sys
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.utils.logging import disable_progress_bar

from benchmarks.bundle.report import Check, WholeRun, render
from benchmarks.bundle.steps import Step, Steps
from benchmarks.gpu.models import llama, with_experts
from quant_pipeline.preflight.rehearsal.twin import byte_tokenizer, random_model

ROOT = Path(__file__).parents[2]
# Two layers of Llama-3.1-8B and of Qwen3-30B-A3B, and small models of the same classes for a CPU.
MODELS = {
    "cuda": (
        llama(4096, 14336, 32, 8, 32000),
        with_experts(llama(2048, 768, 32, 4, 32000), 128, 8, 128),
    ),
    "cpu": (llama(256, 512, 4, 2, 1024), with_experts(llama(256, 128, 4, 2, 1024), 8, 2, 64)),
}
RUNS = (("dense", "nvfp4"), ("experts", "int4_awq"))
CALIBRATION = {"cuda": (64, 2048), "cpu": (8, 128)}
# The most of the time that each step may take. The benchmark gets whatever is left.
TESTS_SHARE, PLAN_SHARE, RUN_SHARE = 0.25, 0.15, 0.3
# The time to stop a step and write the report, and for the benchmark to start and to end.
CLOSING_SECONDS, BENCHMARK_SLACK_SECONDS = 20, 30


def write_model(config: dict[str, Any], folder: Path) -> Path:
    random_model(AutoConfig.for_model(**config | {"num_hidden_layers": 2})).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def write_text(samples: int, length: int, file: Path) -> Path:
    """Write random words, at a token a letter, and enough more of them to hold some out."""
    letters = random.Random(0).choices
    rows = (
        {"text": "".join(letters("etaoin shrdlu,. ", k=length))} for _ in range(2 * samples + 32)
    )
    file.write_text("\n".join(map(json.dumps, rows)))
    return file


def gpu_tests(steps: Steps) -> Check:
    # Only these files are collected, because others import packages that the bundle leaves out.
    files = [
        str(file) for file in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in file.read_text()
    ]
    command = ["-m", "pytest", "-m", "gpu", "-q", "-rfEs", "-p", "no:cacheprovider", *sorted(files)]
    step = steps.run("tests", command, TESTS_SHARE)
    summary = step.output.strip().rpartition("\n")[2]
    status = "skipped" if step.status == "passed" and "passed" not in summary else step.status
    return Check("The GPU tests", status, step.seconds, summary)


def whole_run(steps: Steps, name: str, options: list[str]) -> tuple[Check, WholeRun | None]:
    def call(command: str, share: float) -> Step:
        line = ["-m", "quant_pipeline", command, *options, "--json"]
        return steps.run(f"{name}-{command}", line, share)

    plan, run = call("plan", PLAN_SHARE), call("run", RUN_SHARE)
    status = run.status if plan.status == "passed" else plan.status
    title, seconds = f"`plan` and `run`, {name}", plan.seconds + run.seconds
    if status != "passed":
        return Check(
            title, status, seconds, (run if plan.status == "passed" else plan).last_words
        ), None
    result = json.loads(run.output)
    verdicts = ", ".join(f"{engine} `{verdict}`" for engine, verdict in result["engines"].items())
    check = Check(title, status, seconds, f"{result['format']}, KL {result['kl']:.3g}, {verdicts}")
    return check, WholeRun(name, json.loads(plan.output), result, run.seconds, run.peak_bytes)


def benchmark(steps: Steps, device: str) -> tuple[Check, str]:
    minutes = max(steps.seconds_left - BENCHMARK_SLACK_SECONDS, 0) / 60
    command = ["-u", "-m", "benchmarks.gpu", f"--device={device}", f"--minutes={minutes}"]
    step = steps.run("benchmark", command, 1)
    detail = "" if step.status == "passed" else step.last_words
    return Check("The GPU benchmark", step.status, step.seconds, detail), step.output


def run_checks(steps: Steps, device: str, sizes: str, scratch: Path) -> tuple[str, bool]:
    """Return the report, and whether nothing failed or ran out of time."""
    samples, length = CALIBRATION[sizes]
    text = write_text(samples, length, scratch / "text.jsonl")
    shared = [
        f"--calibration={text}",
        f"--samples={samples}",
        f"--length={length}",
        f"--device={device}",
    ]
    # The models are written on the CPU while the tests have the GPU.
    with ThreadPoolExecutor(1) as pool:
        models: list[Future[Path]] = [
            pool.submit(write_model, config, scratch / name)
            for config, (name, _) in zip(MODELS[sizes], RUNS, strict=True)
        ]
        checks, runs = [gpu_tests(steps)], []
    for model, (name, format) in zip(models, RUNS, strict=True):
        options = [str(model.result()), f"--format={format}", "--engine=transformers", *shared]
        check, run = whole_run(steps, name, options)
        checks.append(check)
        runs += [run] if run else []
    check, layers = benchmark(steps, device)
    checks.append(check)
    passed = all(check.status in ("passed", "skipped") for check in checks)
    return render(device, checks, runs, layers), passed


def main() -> None:
    parser = argparse.ArgumentParser(prog="gpu-bundle.pyz", description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="`cpu` tries the bundle without a GPU.")
    parser.add_argument("--small", action="store_true", help="Small models, as on a CPU.")
    parser.add_argument(
        "--out", type=Path, default=Path("gpu-report"), help="For the report and logs."
    )
    parser.add_argument("--minutes", type=float, default=10, help="When the report is due.")
    parser.add_argument("--started", type=float, default=time.time(), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU on this machine. To try the bundle anyway, add --device cpu.")
    disable_progress_bar()
    args.out.mkdir(parents=True, exist_ok=True)
    sizes = "cpu" if args.small or args.device == "cpu" else "cuda"
    with tempfile.TemporaryDirectory() as scratch:
        deadline = args.started + 60 * args.minutes - CLOSING_SECONDS
        steps = Steps(ROOT, args.out, Path(scratch, "home"), args.device, deadline)
        report, passed = run_checks(steps, args.device, sizes, Path(scratch))
    (args.out / "report.md").write_text(report)
    print(report)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
