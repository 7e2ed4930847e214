"""Add up each stage's cost from its passes, assuming that the page cache holds a few layers."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from quant_pipeline.calibration.methods import METHODS
from quant_pipeline.preflight.estimator.counting import counting
from quant_pipeline.preflight.estimator.ledger import Cost, Ledger
from quant_pipeline.preflight.estimator.machines import Machine
from quant_pipeline.preflight.estimator.passes import Passes
from quant_pipeline.preflight.estimator.stand_ins import FirstOfMany, HollowModel
from quant_pipeline.runtime.memory import metered_by
from quant_pipeline.runtime.ranks import Ranks, acting_as
from quant_pipeline.schema import steps
from quant_pipeline.schema.spec import QuantSpec

# A process's memory before any tensor: its libraries on the host, or CUDA's context on a GPU.
HOST_BYTES, GPU_BYTES = 0.75e9, 1e9
# The fixed time for imports, the rehearsal, tokenizing and the report.
START_SECONDS = 45
# The embedded engine loads the export in three dtypes, and generates answers with both the original
# model and the export.
ENGINE_LOADS, ANSWER_STEPS = 3, 2 * 64


@dataclass(frozen=True)
class Writing:
    """The size of the job in which the model generates its own calibration data."""

    rows: int
    steps: int
    # The size of the KV cache at the end of a passage.
    cache_bytes: int


@dataclass(frozen=True)
class Run:
    spec: QuantSpec
    samples: int
    length: int
    # The number of sequences in the held-out data, and also in the search's data.
    scored: int
    export_bytes: int = 0
    layouts: int = 1
    # How many plans a search measures.
    measured_plans: int = 0
    has_embedded_engine: bool = False
    writing: Writing | None = None
    # The size of a local source, which is hashed before it is first used.
    hashed_bytes: int = 0
    is_delivered: bool = False

    @property
    def calibration_runs_baselines(self) -> bool:
        return self.spec.wider is None and not self.spec.data_free


@dataclass(frozen=True)
class Projection:
    # The cost of each stage.
    costs: dict[str, Cost]
    # The cost of calibrating the slowest layer.
    layer: Cost
    peak_bytes: int

    @property
    def seconds(self) -> float:
        return sum(cost.seconds for cost in self.costs.values())


@contextmanager
def passes_on(
    machine: Machine, folder: Path, spec: QuantSpec, length: int, must_fit: bool = False
) -> Iterator[Passes]:
    """Yield `Passes` that count costs as rank 0 of the simulated machine."""
    ledger = Ledger(replace(machine, memory=machine.memory - resident_bytes(machine)), must_fit)
    model = HollowModel(folder, ledger)
    experts = model.expert_count
    rank = FirstOfMany(0, machine.count, ledger=ledger) if machine.count > 1 else Ranks()
    with torch.no_grad(), metered_by(ledger.memory), acting_as(rank), counting(ledger, experts):
        yield Passes(model, spec, length)


def resident_bytes(machine: Machine) -> int:
    return int(GPU_BYTES if machine.is_gpu else HOST_BYTES)


def project(machine: Machine, folder: Path, run: Run, must_fit: bool = False) -> Projection:
    """Estimate each step's cost on `machine`, for the model whose config is in `folder`."""
    with passes_on(machine, folder, run.spec, run.length, must_fit) as passes:
        held_out = run.scored * run.calibration_runs_baselines
        calibration = passes.calibration(run.samples, held_out=held_out)
        calibration.whole.use_disk(machine, passes.sizes.outer, _baseline_bytes(passes, held_out))
        # Each step's name in the forecast, and its cost. Tasks are not estimated.
        by_step = {
            steps.REHEARSAL: ("start", _start(machine, run)),
            steps.DATA: ("text", _writing(passes, run.writing) if run.writing else Cost()),
            steps.CALIBRATION: ("calibration", calibration.whole),
            steps.SEARCH: (
                "search",
                _search(passes, run) if run.measured_plans else Cost(),
            ),
            steps.EXPORT: ("export", _export(passes, run)),
            steps.LOAD_TEST: ("load test", _load_test(passes, run)),
        }
    if run.is_delivered:
        size = run.layouts * run.export_bytes
        by_step[steps.PUBLISHING] = ("delivery", _on_disk(machine, size, size))
    costs = dict(by_step[step] for step in steps.STEPS if step in by_step)
    peak = max(cost.peak_bytes for cost in costs.values()) + resident_bytes(machine)
    return Projection(costs, calibration.layer, peak)


def first_that_fits(machine: Machine, folder: Path, runs: list[Run]) -> int | None:
    """Return the index of the first run whose peak memory fits, without finishing the others."""
    for index, run in enumerate(runs):
        with suppress(torch.OutOfMemoryError):
            if project(machine, folder, run, must_fit=True).peak_bytes <= machine.memory:
                return index
    return None


def _start(machine: Machine, run: Run) -> Cost:
    cost = _on_disk(machine, run.hashed_bytes)
    cost.parts["python"] += START_SECONDS
    return cost


def _baseline_bytes(passes: Passes, sequences: int) -> int:
    """Return the size of both baselines' last hidden states."""
    inventory = passes.model.inventory
    return 2 * sequences * passes.length * inventory.head.columns * inventory.dtype.itemsize


def _export(passes: Passes, run: Run) -> Cost:
    with acting_as(Ranks()):
        cost = passes.exporting(run.layouts).whole
    # What isn't quantized is copied after the layers, with no arithmetic beside it.
    copied = max(0, run.export_bytes - cost.written_bytes / run.layouts)
    cost.use_disk(passes.ledger.machine, passes.sizes.outer + copied, run.layouts * copied)
    # The checks of the finished files read every scale again.
    cost.use_disk(passes.ledger.machine, run.layouts * passes.sizes.scales)
    return cost


def _load_test(passes: Passes, run: Run) -> Cost:
    cost = passes.scoring(run.scored, baselines=not run.calibration_runs_baselines).whole
    # Either calibration stored both baselines' states, or the original's are stored now.
    size, machine = _baseline_bytes(passes, run.scored), passes.ledger.machine
    read, written = (size, 0) if run.calibration_runs_baselines else (0, size / 2)
    cost.use_disk(machine, 2 * passes.sizes.outer + read, written)
    cost.add(passes.logits(3 + run.has_embedded_engine), run.scored)
    if run.has_embedded_engine:
        cost.add(_embedded_engine(passes, run))
    return cost


def _writing(passes: Passes, writing: Writing) -> Cost:
    machine, size = passes.ledger.machine, passes.model.source_bytes
    cost = _on_disk(machine, size)
    cost.add(passes.generating(writing.rows).whole, writing.steps)
    # Each step copies and reads the KV cache, which is half full on average.
    cost.parts["elementwise"] += writing.steps * 1.5 * writing.cache_bytes / machine.elementwise
    cost.parts["copies"] += machine.is_gpu * size / machine.pageable
    # Growing the KV cache copies only one layer's part at a time.
    cost.peak_bytes = size + writing.cache_bytes
    return cost


def _search(passes: Passes, run: Run) -> Cost:
    cost = passes.sensitivity(run.scored).whole
    refits = run.measured_plans * METHODS[run.spec.method].sequential
    # The search measures the original, both ends of the curve, and each plan before and after
    # refitting.
    measurements = 3 + run.measured_plans + refits
    cost.add(passes.scoring(run.scored).whole, measurements)
    # The original is scored from the source, where the others are scored from their codes.
    cost.use_disk(passes.ledger.machine, max(0, passes.model.source_bytes - run.export_bytes))
    cost.add(passes.logits(2), measurements * run.scored / passes.ledger.machine.count)
    if refits:
        cost.add(passes.calibration(run.samples, refit=True).whole, refits)
    return cost


def _embedded_engine(passes: Passes, run: Run) -> Cost:
    """Count the embedded engine's time. Its memory is ignored, as it starts only if it fits."""
    machine, model = passes.ledger.machine, passes.model
    loaded = model.source_bytes + ENGINE_LOADS * run.export_bytes
    logits = 2 * run.scored * run.length * model.inventory.head.rows
    cost = _on_disk(machine, loaded)
    cost.parts["copies"] += (machine.is_gpu * loaded + 2 * logits) / machine.pageable
    with acting_as(Ranks()):
        cost.add(passes.scoring(run.scored).whole)
        cost.add(passes.generating(3).whole, ANSWER_STEPS)
    return cost


def _on_disk(machine: Machine, read: float, written: float = 0) -> Cost:
    cost = Cost()
    cost.use_disk(machine, read, written)
    return cost
