"""The fifth stage: try the export on its engines, and publish it if it holds up."""

from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from quant_pipeline import steps
from quant_pipeline.devices.gpus import gpu_name
from quant_pipeline.findings import Outcome
from quant_pipeline.loadtest import may_pass_again
from quant_pipeline.loadtest.launch import engine_identity
from quant_pipeline.stages.chain import Chain
from quant_pipeline.stages.release import release_checkpoint
from quant_pipeline.stages.services import Services
from quant_pipeline.store.artifacts import Artifact

if TYPE_CHECKING:
    from quant_pipeline.loadtest.held_out import HeldOut


def load_test_and_publish(services: Services, chain: Chain) -> list[Artifact]:
    tested = _load_test(services, chain)
    if not tested.outcome.passed:
        return [tested]
    return [tested, *release_checkpoint(services.store, chain.extended([tested]))]


def _load_test(services: Services, chain: Chain) -> Artifact:
    request, launchers = chain.request, services.launchers
    setup = engine_identity(request, launchers)

    def make(out: Path) -> Outcome:
        from quant_pipeline.loadtest.load_test import load_test

        source, dataset, codes, export = services.inputs(chain, "dataset", "search", "export")
        layouts = chain.facts(services.store)["export"]["layouts"]
        folders = {layout: export / layout for layout in layouts.values()}
        passed = _run_held_out(services, chain, setup["embedded"], list(folders))
        inputs = (request, source, dataset, codes, layouts, folders, launchers, out)
        return services.gpus.run(
            lambda devices: load_test(*inputs, devices[0], server_devices=devices, passed=passed),
            request.device,
            # Only a server spreads the model over several GPUs.
            count=request.tp if setup["servers"] else 1,
        )

    identity = {
        "version": steps.LOAD_TEST.version,
        "engines": setup,
        "gpu": gpu_name(request.device),
        **chain.inputs("export"),
        "files": services.store.content("export", chain.keys["export"]),
    }
    # A stored failure stands, unless it may have been the machine's or a server's.
    attempts = (
        services.build(chain, "load_test", identity | {"attempt": n}, make) for n in count()
    )
    return next(
        tested for tested in attempts if not (tested.reused and may_pass_again(tested.outcome))
    )


def _run_held_out(
    services: Services, chain: Chain, libraries: dict[str, str], layouts: list[str]
) -> "HeldOut":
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

    # Neither the format nor the budget is in the key.
    identity = {
        "version": steps.LOAD_TEST.version,
        "libraries": libraries,
        "gpu": gpu_name(chain.request.device),
        "model": services.model_key(chain),
        **chain.inputs("dataset"),
    }
    original = services.build(chain, "original", identity, make)
    return passes[0] if passes else run(original.folder)
