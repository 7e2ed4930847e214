"""The load-test stage, which tests the export on each of its engines."""

from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from quant_pipeline.loadtest.transient import may_pass_again
from quant_pipeline.process.progress import announce
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.serving.selection import engine_identity
from quant_pipeline.stages.export import export_checkpoint
from quant_pipeline.stages.rehearsal import adapters_identity
from quant_pipeline.stages.search import search_plan
from quant_pipeline.stages.services import Services
from quant_pipeline.store.artifacts import Artifact
from quant_pipeline.store.chain import Chain

if TYPE_CHECKING:
    from quant_pipeline.loadtest.held_out import HeldOut

MAX_CORRECTIONS = 4


def load_test_export(services: Services, chain: Chain) -> list[Artifact]:
    """Test the export. If its only fault is a KL over --max-kl, search again with more bits."""
    artifacts, limit = [_load_test(services, chain)], chain.request.max_kl
    for _ in range(MAX_CORRECTIONS if limit else 0):
        errors = {
            finding.rule
            for finding in artifacts[-1].outcome.findings
            if finding.severity == "error"
        }
        if not limit or errors != {rules.QUALITY_LIMIT.id}:
            break
        facts = chain.extended(artifacts).facts(services.store)
        kl, planned = facts["load_test"]["quality"]["kl"], facts["search"]
        announce(chain.request.format, "correcting the plan", f"KL {kl:.4g} is over {limit:g}")
        searched = search_plan(services, chain, aim=planned["kl"] * limit / kl)[-1]
        if not searched.outcome.passed or searched.outcome.facts["bits"] <= planned["bits"]:
            break
        exported = export_checkpoint(services, chain.extended([searched]))[-1]
        if not exported.outcome.passed:
            break
        note = _note_correction(services, planned["bits"], kl, searched.outcome.facts["bits"])
        artifacts = [
            searched,
            exported,
            note,
            _load_test(services, chain.extended([searched, exported])),
        ]
    return artifacts


def _note_correction(services: Services, bits: float, kl: float, new_bits: float) -> Artifact:
    message = (
        f"At {bits:.2f} bits the engine's KL was {kl:.4g}, so the plan was widened to "
        f"{new_bits:.2f}."
    )
    note = Outcome({}, {"within_quality_limit": [rules.PLAN_CORRECTED.info("plan", message)]})
    return services.store.build("correction", {"note": message}, lambda _: note)


def _load_test(services: Services, chain: Chain) -> Artifact:
    request, launchers = chain.request, services.launchers
    engines = engine_identity(request, launchers)
    layouts = chain.facts(services.store)["export"]["layouts"]

    def make(out: Path) -> Outcome:
        from quant_pipeline.loadtest.load_test import load_test

        source, dataset, codes, export = services.inputs(chain, "dataset", "search", "export")
        folders = {layout: export / layout for layout in layouts.values()}
        held_out_states = _run_held_out(services, chain, list(folders))
        inputs = (request, source, dataset, codes, layouts, folders, launchers, out)
        return services.gpus.run(
            lambda devices: load_test(
                *inputs, devices[0], server_devices=devices, held_out_states=held_out_states
            ),
            request.device,
            # Only a server spreads the model over several GPUs.
            count=max(request.tp, request.original_gpus) if engines["servers"] else 1,
        )

    identity = {"engines": engines, "layouts": layouts, **adapters_identity(request)}
    # A stored failure is reused, unless the machine or a server may have caused it.
    attempts = (
        services.build(chain, "load_test", identity | {"attempt": n}, make) for n in count()
    )
    return next(
        attempt for attempt in attempts if not (attempt.reused and may_pass_again(attempt.outcome))
    )


def _run_held_out(services: Services, chain: Chain, layouts: list[str]) -> "HeldOut":
    """Run the held-out data. The original's states are cached for other formats and budgets."""
    from quant_pipeline.calibration.codes import BASELINES_FILE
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

    if (codes / BASELINES_FILE).exists():  # Calibration has run the original already.
        return run(None)
    original = services.build(chain, "original", {}, make)
    return passes[0] if passes else run(original.folder)
