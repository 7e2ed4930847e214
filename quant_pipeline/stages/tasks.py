"""Task scores and answers' length. The original's are stored, for every format and limit."""

from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from quant_pipeline import steps
from quant_pipeline.devices.gpus import gpu_name
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.findings import Outcome
from quant_pipeline.loadtest.launch import engine_identity
from quant_pipeline.planning.estimates import estimate
from quant_pipeline.progress import announce
from quant_pipeline.stages.chain import Chain
from quant_pipeline.stages.services import Services
from quant_pipeline.store.artifacts import Artifact
from quant_pipeline.tasks.checks import judge
from quant_pipeline.tasks.evaluate import (
    answer_size,
    evaluate,
    fitting_cap,
    load_scored,
    scoring_engine,
)
from quant_pipeline.tasks.job import Listed


def plan_tasks(services: Services, chain: Chain, listed: dict[str, Listed]) -> list[Artifact]:
    """What will be scored, and on which engine. Refuses if none here can."""
    request = chain.request
    if not request.has_tasks_or_answers:
        return []
    size = estimate(request, chain.facts(services.store)["recipe"]).source_bytes
    facts = {
        "tasks": listed,
        "engine": scoring_engine(request, services.launchers, listed, size),
        "cap": fitting_cap(request, services.hub.fetch_config(chain.model)),
    }
    return [services.store.build("task_list", facts, lambda _: Outcome(facts))]


def score_tasks(services: Services, chain: Chain) -> list[Artifact]:
    if "task_list" not in chain.keys:
        return []
    store = services.store
    planned = chain.outcome(store, "task_list").facts
    request = chain.request
    if cap := planned.get("cap"):
        request = request.model_copy(update={"answer_tokens": cap})
        chain = replace(chain, request=request)
    layout = chain.facts(store)["export"]["layouts"][planned["engine"]]
    files = [chain.keys["export"], store.content("export", chain.keys["export"]), layout]
    made = [_score(services, chain, "original_tasks", services.model_key(chain), None)]
    if made[0].outcome.passed:
        made.append(_score(services, chain, "checkpoint_tasks", files, layout))
    if not made[-1].outcome.passed:
        return made

    def compare(_: Path) -> Outcome:
        original, ours = (load_scored(one.folder) for one in made)
        cap = answer_size(request)[1]
        return judge(request, planned["engine"], planned["tasks"], original, ours, cap)

    identity = {
        "scores": [store.content(one.stage, one.key) for one in made],
        "keys": [one.key for one in made],
        **chain.options("min_recovery", "max_length_increase"),
    }
    return [*made, store.build("tasks", identity, compare)]


def _score(
    services: Services, chain: Chain, stage: str, model: Any, layout: str | None
) -> Artifact:
    """Of the export in this layout, or else of the original."""
    request, launchers = chain.request, services.launchers
    engine = chain.outcome(services.store, "task_list").facts["engine"]
    name, setup = parse_engine(engine).name, engine_identity(request, launchers)
    is_served = name != "transformers"

    def make(out: Path) -> Outcome:
        announce(
            request.format, "tasks", f"scoring the {'export' if layout else 'original'} on {name}"
        )
        source, export = services.inputs(chain, "export")
        folder = export / layout if layout else source
        return services.gpus.run(
            lambda devices: evaluate(request, engine, launchers, folder, not layout, out, devices),
            request.device,
            count=request.tp if name in setup["servers"] else 1,
        )

    identity = {
        "version": steps.TASKS.version,
        "model": model,
        **chain.inputs("task_list"),
        "lm-eval": version("lm-eval") if request.task else None,
        "answers": answer_size(request),
        "engine": (setup["servers"] | setup["emulated"])[name] if is_served else setup["embedded"],
        "gpu": gpu_name(request.device),
    }
    return services.build(chain, stage, identity, make, redo=lambda outcome: not outcome.passed)
