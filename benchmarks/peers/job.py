"""The job that the benchmark gives to a peer's script, and the facts that the script returns."""

import json
import resource
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Job:
    model: str
    method: str
    format: str
    int4_group: int
    bits: float | None
    device: str
    # The row's own folder. A peer saves its checkpoint in `checkpoint` below it.
    folder: str
    tokens: list[list[int]]
    widen: bool = False
    fuse: bool = False

    @property
    def checkpoint(self) -> Path:
        return Path(self.folder) / "checkpoint"

    @property
    def work(self) -> Path:
        return Path(self.folder).parent.parent


def cpu_seconds() -> float:
    """Return the CPU time of this process and its finished children, such as a compiler."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def serve(quantize: Callable[[Job], dict[str, Any]]) -> None:
    """Run the job named on the command line, and write its facts. Imports are not timed."""
    from quant_pipeline.runtime.arithmetic import NativeArithmetic

    path = Path(sys.argv[1])
    job = Job(**json.loads(path.read_text()))
    start = cpu_seconds()
    with NativeArithmetic() if job.widen else nullcontext():
        facts = quantize(job)
    facts.setdefault("quantize_cpu_seconds", cpu_seconds() - start)
    path.with_name("facts.json").write_text(json.dumps(facts))
