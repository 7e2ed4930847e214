"""The task stage, which compares lm-eval scores and answer lengths with the original model's.

The original's results are cached, and shared by every format and limit.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.preflight.estimates import estimate
from quant_pipeline.process.progress import announce
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.serving.selection import engine_identity
from quant_pipeline.stages.keys import READS, Reads
from quant_pipeline.stages.services import Services
from quant_pipeline.store.artifacts import Artifact
from quant_pipeline.store.chain import Chain
from quant_pipeline.tasks.checks import judge
from quant_pipeline.tasks.evaluate import (
    answer_size,
    evaluate,
    fitting_cap,
    list_tasks,
    load_scored,
    scoring_engine,
)
from quant_pipeline.tasks.job import Listed


@dataclass(frozen=True)
class ScoredModel:
    label: str
    # This is called only if the scores aren't cached.
    folder: Callable[[], Path]
    # Whether it is loaded as the original is: dequantized, or on the original's GPUs.
    as_original: bool
    # What tells it from other models, in the cache key.
    identity: dict[str, str | None]


def prepare_tasks(services: Services, chain: Chain, listed: dict[str, Listed]) -> list[Artifact]:
    """Record which tasks will be scored and on which engine, or refuse if no engine here can."""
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
    """Score the original and the export, and compare them. Without tasks, this does nothing."""
    if "task_list" not in chain.keys:
        return []
    store = services.store
    # A task may have been edited since the first asset listed it, hours or days ago.
    task_facts = dict(chain.outcome(store, "task_list").facts)
    task_facts["tasks"] = list_tasks(chain.request, services.hub.fetch_config(chain.model))
    task_list = store.build("task_list", task_facts, lambda _: Outcome(task_facts))
    chain, request = chain.extended([task_list]), chain.request
    if cap := task_facts.get("cap"):
        request = request.model_copy(update={"answer_tokens": cap})
        chain = replace(chain, request=request)
    layout = chain.facts(store)["export"]["layouts"][task_facts["engine"]]
    scores = [score_original(services, chain)]
    if scores[0].outcome.passed:
        export = ScoredModel(
            "the export", lambda: chain.folder(store, "export") / layout, False, {"layout": layout}
        )
        scores.append(score_model(services, chain, "checkpoint_tasks", export))
    if not scores[-1].outcome.passed:
        return [task_list, *scores]

    def compare(_: Path) -> Outcome:
        original, quantized = (load_scored(one.folder, scores[0].folder) for one in scores)
        cap = answer_size(request)[1]
        return judge(request, task_facts["engine"], task_facts["tasks"], original, quantized, cap)

    identity = services.identity(chain.extended(scores), READS["tasks"])
    identity |= {**chain.inputs("task_list"), "answers": answer_size(request)}
    return [task_list, *scores, store.build("tasks", identity, compare)]


def score_original(services: Services, chain: Chain) -> Artifact:
    model = ScoredModel("the original", lambda: services.inputs(chain)[0], True, {"layout": None})
    return score_model(services, chain, "original_tasks", model)


def score_model(
    services: Services, chain: Chain, stage: str, model: ScoredModel, reads: Reads | None = None
) -> Artifact:
    """Score a model on the chain's task list."""
    request, launchers = chain.request, services.launchers
    task_facts = chain.outcome(services.store, "task_list").facts
    engine = task_facts["engine"]
    name, engines = parse_engine(engine).name, engine_identity(request, launchers)

    def make(out: Path) -> Outcome:
        announce(request.format, "tasks", f"scoring {model.label} on {name}")
        folder, gpus = model.folder(), request.original_gpus if model.as_original else request.tp
        inputs = (request, engine, task_facts["tasks"], launchers, folder, model.as_original, out)
        return services.gpus.run(
            lambda devices: evaluate(*inputs, devices),
            request.device,
            count=gpus if name in engines["servers"] else 1,
        )

    identity = {
        **chain.inputs("task_list"),
        **model.identity,
        "answers": answer_size(request),
        "server": None
        if name == "transformers"
        else (engines["servers"] | engines["emulated"])[name],
    }
    return services.build(
        chain, stage, identity, make, redo=lambda outcome: not outcome.passed, reads=reads
    )
