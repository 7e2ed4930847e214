"""Check a GPU's results against the CPU's, then time and profile one layer of each large model.

python -m benchmarks.gpu

Without CUDA it runs small shapes on the CPU, with the Triton kernel in its interpreter.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch.profiler import profile

from benchmarks.gpu.agreement import checks
from benchmarks.gpu.models import (
    LARGE,
    SMALL,
    Calibration,
    RandomModel,
    random_tokens,
    spec_for,
    write_config,
)
from quant_pipeline.devices.attempts import release_cached_memory
from quant_pipeline.preflight.estimator.ledger import Cost
from quant_pipeline.preflight.estimator.machines import GPUS, Machine
from quant_pipeline.preflight.estimator.rates import with_measured_rates
from quant_pipeline.preflight.estimator.whole_run import passes_on
from quant_pipeline.runtime.memory import measure_memory, metered_by

HOST_BYTES = 64 * 10**9
# A row is started only if it would meet the deadline even at this multiple of its estimate.
SLOWER = 4
PROFILED_SAMPLES, PROFILED_OPERATORS = 16, 8
HEADER = """
| Layer | Method | Seconds | Estimated | Peak GB | Estimated | Copied GB, estimated |
| --- | --- | --- | --- | --- | --- | --- |"""


def machine_for(device: torch.device) -> Machine:
    """Return the estimator's machine model. A known GPU uses its listed rates, to test them."""
    if device.type != "cuda":
        cpu = replace(GPUS["h100"], name="cpu", memory=HOST_BYTES, is_gpu=False)
        return with_measured_rates(cpu, "cpu")
    properties = torch.cuda.get_device_properties(device)
    named = (gpu for name, gpu in GPUS.items() if name in properties.name.lower().replace(" ", ""))
    measured = with_measured_rates(replace(GPUS["h100"], name=properties.name), str(device))
    machine = next(named, measured)
    for rate, unit in (("float32", "TFLOP/s"), ("bfloat16", "TFLOP/s"), ("elementwise", "TB/s")):
        found, assumed = (getattr(one, rate) / 1e12 for one in (measured, machine))
        print(f"{properties.name}, {rate}: {found:.3g} {unit}, and {assumed:.3g} is assumed")
    return replace(machine, memory=properties.total_memory, host_memory=HOST_BYTES)


def timed(work: Callable[[], object], device: torch.device) -> tuple[float, str]:
    """Run `work`, and return its seconds and, on a GPU, its peak memory in GB."""
    is_gpu = device.type == "cuda"
    if is_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    work()
    if is_gpu:
        torch.cuda.synchronize()
    peak = f"{torch.cuda.max_memory_allocated() / 1e9:.1f}" if is_gpu else ""
    return time.perf_counter() - started, peak


def slowest_operators(calibration: Calibration, device: torch.device) -> Iterator[str]:
    with profile() as profiled:
        calibration.run()
    clock = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    # Kernels are listed too, and would count each operator's time twice.
    operators = (event for event in profiled.key_averages() if event.device_type.name == "CPU")
    times = sorted(
        ((getattr(event, clock), event.key, event.count) for event in operators), reverse=True
    )
    total = sum(event[0] for event in times) or 1
    for spent, name, count in times[:PROFILED_OPERATORS]:
        yield f"  {spent / total:4.0%}  {name}, {count} calls"


def estimated(machine: Machine, model: RandomModel, method: str, tokens: torch.Tensor) -> Cost:
    with passes_on(machine, model.folder, spec_for(model, method), tokens.shape[1]) as passes:
        cost = passes.calibration(len(tokens)).layer
    cost.parts.pop("disk")  # These weights are in memory.
    return cost


def run(device: torch.device, small: bool, deadline: float, folder: Path) -> bool:
    passed = True
    for name, difference, limit in checks(str(device), folder):
        passed &= (holds := difference <= limit)
        print(f"{'ok  ' if holds else 'FAIL'} {name}: {difference:.2g}, limit {limit:g}")
    machine, profiles = machine_for(device), []
    print(HEADER)
    for name, config in (SMALL if small else LARGE).items():
        model = RandomModel(write_config(config, folder), str(device))
        tokens = random_tokens(model, *((16, 128) if small else (256, 2048)))
        for method in ("gptq", "best"):
            cost = estimated(machine, model, method, tokens)
            if time.monotonic() + SLOWER * cost.seconds > deadline:
                print(f"| {name} | `{method}` | out of time | {cost.seconds:.2f} | | | |")
                continue
            seconds, peak = timed(Calibration(model, method, tokens).run, device)
            sizes = f"{peak} | {cost.peak_bytes / 1e9:.1f} | {cost.copied_bytes / 1e9:.1f}"
            print(
                f"| {name} | `{method}` | {seconds:.2f} | {cost.seconds:.2f} | {sizes} |",
                flush=True,
            )
            if method == "best" and time.monotonic() + SLOWER * seconds < deadline:
                few = tokens[:PROFILED_SAMPLES]
                profiles.append(f"\n{name}, `best`, {len(few)} samples:")
                profiles += slowest_operators(Calibration(model, method, few), device)
        del model
        release_cached_memory()
    print("\n".join(profiles))
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--small", action="store_true", help="Small shapes, as on a CPU.")
    parser.add_argument("--minutes", type=float, default=7, help="Start no row that ends later.")
    args = parser.parse_args()
    device, deadline = torch.device(args.device), time.monotonic() + 60 * args.minutes
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif os.environ.get("TRITON_INTERPRET") != "1":
        os.environ["TRITON_INTERPRET"] = "1"
        # Triton reads that variable as it is imported, which torch may already have done.
        if "triton" in sys.modules:
            os.execv(sys.executable, sys.orig_argv)

    def meter(asked: torch.device) -> tuple[int, int]:
        """Measuring the host would take psutil."""
        return measure_memory(asked) if asked.type == "cuda" else (HOST_BYTES, 0)

    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), metered_by(meter):
        passed = run(device, args.small or device.type == "cpu", deadline, Path(folder))
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
