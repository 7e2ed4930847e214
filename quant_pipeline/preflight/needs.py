"""Run the estimator to find how much of a machine's memory and time a request would take."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from quant_pipeline.data.dataset import generates_own_data
from quant_pipeline.data.parts import part_sizes
from quant_pipeline.devices.faults import describe
from quant_pipeline.devices.gpus import device_kind, device_names
from quant_pipeline.devices.memory import device_memory
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.preflight.estimates import disk_shortage, estimate, memory_bound, shortage
from quant_pipeline.preflight.estimator.machines import GPUS, Machine
from quant_pipeline.schema.facts import RecipeFacts
from quant_pipeline.schema.request import Request
from quant_pipeline.schema.spec import QuantSpec
from quant_pipeline.serving.embedded.capacity import holds

if TYPE_CHECKING:
    from quant_pipeline.preflight.estimator.whole_run import Projection, Run

T = TypeVar("T")
W = TypeVar("W")

# How many plans a search with --max-kl usually measures.
KL_MEASUREMENTS = 3

logger = logging.getLogger(__name__)


def this_machine(device: str) -> Machine:
    """Describe this machine with its real memory. Its rates are an H100's until measured."""
    kind, count = device_kind(device), len(device_names(device))
    # Ranks on a CPU share its memory.
    memory = device_memory(device).total / (count if kind == "cpu" else 1)
    host = device_memory("cpu").total / count
    machine = replace(GPUS["h100"], name=kind, memory=memory, host_memory=host, count=count)
    return machine if kind == "cuda" else replace(machine, is_gpu=False, links=machine.pageable)


def _call(work: Callable[[], T], _: str) -> T:
    return work()


@dataclass
class Needs:
    """The memory and time that one model takes on one machine, cached for each request."""

    facts: RecipeFacts
    config: Path
    machine: Machine
    _projections: dict[str, "Projection | None"] = field(default_factory=dict)

    def projection(self, request: Request) -> "Projection | None":
        """Estimate the run's costs, or return None if the model's code needs real values."""
        from quant_pipeline.preflight.estimator.whole_run import project

        if (key := request.model_dump_json()) not in self._projections:
            self._projections[key] = self._count(project, self._run(request), request)
        return self._projections[key]

    def peak(self, request: Request) -> int | None:
        """Return the peak memory on each GPU, or on the host for a CPU run.

        If a quick upper bound fits easily, that bound is returned and the estimator doesn't run.
        """
        if (bound := memory_bound(request, self.facts)) < self.machine.memory / 2:
            return self._sharing * bound
        projection = self.projection(request)
        return self._sharing * projection.peak_bytes if projection else None

    def memory_shortage(self, request: Request) -> list[Refusal]:
        """Return a refusal if the run's peak memory is more than the machine has."""

        def first_variant(variants: list[Request]) -> int | None:
            from quant_pipeline.preflight.estimator.whole_run import first_that_fits

            return self._count(first_that_fits, [*map(self._run, variants)], request)

        resource = "GPU memory" if self.machine.is_gpu else "memory"
        needed, total = self.peak(request) or 0, round(self._sharing * self.machine.memory)
        return shortage(request, Refusal, resource, needed, total, first_variant)

    def shortages(self, request: Request, folder: Path) -> list[Refusal]:
        """List what this machine lacks for the run. `folder` is on the disk that it writes to."""
        return self.memory_shortage(request) + disk_shortage(request, self.facts, folder)

    def refuse_if_too_large(self, request: Request, folder: Path) -> None:
        if not request.ignore_estimates and (lacking := self.shortages(request, folder)):
            raise lacking[0]

    @property
    def _sharing(self) -> int:
        """How many ranks share one memory."""
        return 1 if self.machine.is_gpu else self.machine.count

    def _count(
        self, count: Callable[[Machine, Path, W], T], workload: W, request: Request
    ) -> T | None:
        """Run the estimator in its own process, to keep fake tensors out of libraries' caches."""
        from quant_pipeline.runtime.rank_processes import run_on_ranks

        work = partial(_call, partial(count, self.machine, self.config, workload))
        try:
            return run_on_ranks(work, ["cpu"], request.trust_remote_code)
        except (RuntimeError, Unavailable) as error:
            logger.warning("The run could not be estimated (%s).", describe(error)[:300])
            return None

    def _run(self, request: Request) -> "Run":
        """Describe the request's workload to the estimator."""
        from quant_pipeline.data.generation import generation_workload
        from quant_pipeline.models.skeleton import trusting_remote_code
        from quant_pipeline.preflight.estimator.whole_run import Run, Writing

        spec = QuantSpec.from_json(self.facts["recipe"])
        if request.method != spec.method:  # A refusal is looking for a cheaper method to suggest.
            spec = replace(spec, method=request.method, data_free=False)
        sizes, length = estimate(request, self.facts), request.length or 0
        parts, machine = part_sizes(request.samples or 0), self.machine
        kind, writing = "cuda" if machine.is_gpu else "cpu", None
        if generates_own_data(request, spec.data_free) and sizes.loaded_bytes < machine.memory:
            count = parts["held_out"] if spec.data_free else sum(parts.values())
            with trusting_remote_code(request.trust_remote_code):
                workload = generation_workload(
                    self.config, count, length, kind, int(machine.memory)
                )
            writing = Writing(*workload)
        engines = {parse_engine(engine).name for engine in request.engine}
        return Run(
            spec,
            parts["calibration"],
            length,
            parts["held_out"],
            sizes.bytes,
            len({*self.facts["layouts"].values()}),
            KL_MEASUREMENTS if request.max_kl else int(request.has_budget),
            "transformers" in engines and holds(sizes.loaded_bytes, kind, machine.memory),
            writing,
            # The config's folder has weights only if it is the source itself.
            sum(file.stat().st_size for file in self.config.glob("*.safetensors")),
            request.output is not None,
        )
