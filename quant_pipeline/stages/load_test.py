"""The fifth stage: try the export on its engines, and publish it if it holds up."""

from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from quant_pipeline.loadtest import may_pass_again
from quant_pipeline.process.progress import announce
from quant_pipeline.release.publish import release_checkpoint
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.serving.launch import engine_identity
from quant_pipeline.stages.export import export_checkpoint
from quant_pipeline.stages.search import search_plan
from quant_pipeline.stages.services import Services
from quant_pipeline.stages.tasks import score_tasks
from quant_pipeline.store.artifacts import Artifact
from quant_pipeline.store.chain import Chain

if TYPE_CHECKING:
    from quant_pipeline.loadtest.held_out import HeldOut

MOST_CORRECTIONS = 4


def load_test_and_publish(services: Services, chain: Chain) -> list[Artifact]:
    made = _test_within_limit(services, chain)
    if made[-1].outcome.passed:
        made += score_tasks(services, chain.extended(made))
    if made[-1].outcome.passed:
        made += release_checkpoint(services.store, chain.extended(made))
    return made


def _test_within_limit(services: Services, chain: Chain) -> list[Artifact]:
    """If the engine finds a plan just over --max-kl, a wider one takes its place."""
    made, limit = [_load_test(services, chain)], chain.request.max_kl
    for _ in range(MOST_CORRECTIONS if limit else 0):
        errors = {one.rule for one in made[-1].outcome.findings if one.severity == "error"}
        if not limit or errors != {rules.QUALITY_LIMIT.id}:
            break
        facts = chain.extended(made).facts(services.store)
        kl, planned = facts["load_test"]["quality"]["kl"], facts["search"]
        announce(chain.request.format, "correcting the plan", f"KL {kl:.4g} is over {limit:g}")
        searched = search_plan(services, chain, aim=planned["kl"] * limit / kl)[-1]
        if not searched.outcome.passed or searched.outcome.facts["bits"] <= planned["bits"]:
            break
        exported = export_checkpoint(services, chain.extended([searched]))[-1]
        if not exported.outcome.passed:
            break
        noted = _note_correction(services, planned["bits"], kl, searched.outcome.facts["bits"])
        made = [
            searched,
            exported,
            noted,
            _load_test(services, chain.extended([searched, exported])),
        ]
    return made


def _note_correction(services: Services, bits: float, kl: float, wider: float) -> Artifact:
    message = (
        f"At {bits:.2f} bits the engine's KL was {kl:.4g}, so the plan was widened to {wider:.2f}. "
        "The assets upstream show the first plan."
    )
    note = Outcome({}, {"within_quality_limit": [rules.PLAN_CORRECTED.info("plan", message)]})
    return services.store.build("correction", {"note": message}, lambda _: note)


def _load_test(services: Services, chain: Chain) -> Artifact:
    request, launchers = chain.request, services.launchers
    setup = engine_identity(request, launchers)
    layouts = chain.facts(services.store)["export"]["layouts"]

    def make(out: Path) -> Outcome:
        from quant_pipeline.loadtest.load_test import load_test

        source, dataset, codes, export = services.inputs(chain, "dataset", "search", "export")
        folders = {layout: export / layout for layout in layouts.values()}
        passed = _run_held_out(services, chain, list(folders))
        inputs = (request, source, dataset, codes, layouts, folders, launchers, out)
        return services.gpus.run(
            lambda devices: load_test(*inputs, devices[0], server_devices=devices, passed=passed),
            request.device,
            # Only a server spreads the model over several GPUs.
            count=request.tp if setup["servers"] else 1,
        )

    identity = {"engines": setup, "layouts": layouts}
    # A stored failure stands, unless it may have been the machine's or a server's.
    attempts = (
        services.build(chain, "load_test", identity | {"attempt": n}, make) for n in count()
    )
    return next(
        tested for tested in attempts if not (tested.reused and may_pass_again(tested.outcome))
    )


def _run_held_out(services: Services, chain: Chain, layouts: list[str]) -> "HeldOut":
    """The original's part is stored, for the other formats and budgets."""
    from quant_pipeline.loadtest.held_out import run_held_out

    source, dataset, codes = services.inputs(chain, "dataset", "search")
    passes = []

    def run(original: Path | None) -> "HeldOut":
        return services.on_ranks(
            chain, partial(run_held_out, source, dataset, codes, layouts, original)
        )

    def make(out: Path) -> Outcome:
        passes.append(run(None))
        passes[0].save_original(out)
        return Outcome()

    original = services.build(chain, "original", {}, make)
    return passes[0] if passes else run(original.folder)
