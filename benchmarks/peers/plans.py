"""Compare other plans for the same bit budget, all on our codes, so that only the plan differs."""

import json
import random
from pathlib import Path
from typing import Any

from safetensors import safe_open

from benchmarks.peers.job import Job, serve
from benchmarks.rows import Row, tuned
from benchmarks.score import EXPECTED
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.hub.fetch import fetch_model, resolve_model
from quant_pipeline.runtime.reference import Reference
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.search.measurements import measure
from quant_pipeline.search.space import Group, Plan, Space

RANDOM_PLANS = 5


def fill(space: Space, order: list[Group], bits: float) -> Plan:
    """Move each group in turn to the higher-precision format, if the budget still allows it."""
    room, widened = space.room(bits), set()
    for group in order:
        if group.cost <= room:
            room -= group.cost
            widened.add(group.name)
    return space.widening(widened)


def rival_plans(space: Space, bits: float) -> dict[str, Plan]:
    down_first = sorted(space.groups, key=lambda group: "down_proj" not in group.name)
    plans = {"`down_proj` first": fill(space, down_first, bits)}
    for seed in range(RANDOM_PLANS):
        shuffled = random.Random(seed).sample(space.groups, len(space.groups))
        plans[f"random, seed {seed}"] = fill(space, shuffled, bits)
    return plans


def compare_plans(job: Job) -> dict[str, Any]:
    def finished(row: Row) -> dict[str, Any]:
        return json.loads((Path(job.folder).parent / row.name / "run.json").read_text())

    assert job.bits is not None
    rival = Row("modelopt", "auto_quantize", job.format, bits=job.bits)
    searched = Path(finished(tuned(job.method, job.format, bits=job.bits))["codes"])
    # The search may have refitted its codes to its own plan, which would be unfair to the others.
    (calibrated,) = searched.parents[2].glob("calibration/*/*/codes.json")
    ours = Codes(calibrated.parent).with_plan(Codes(searched).plan)
    model = StreamedModel(fetch_model(resolve_model(job.model)), job.device)
    space = Space(model.inventory, ours.spec)
    plans = {
        "ours": ours.plan,
        "`auto_quantize`'s": finished(rival)["plan"],
    }
    with safe_open(job.work / EXPECTED, "pt") as expected:
        tokens = expected.get_tensor("tokens")
    reference = Reference.run(model, tokens)
    return {
        "plans": {
            name: {"bits": space.bits(plan), "kl": measure(reference, ours.with_plan(plan)).kl}
            for name, plan in (plans | rival_plans(space, job.bits)).items()
        }
    }


if __name__ == "__main__":
    serve(compare_plans)
