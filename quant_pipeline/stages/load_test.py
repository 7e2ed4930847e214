"""The fifth stage: try the export on its engines, and publish it if it holds up."""

from itertools import count
from pathlib import Path

from quant_pipeline import steps
from quant_pipeline.devices.gpus import gpu_name
from quant_pipeline.findings import Outcome
from quant_pipeline.loadtest import may_pass_again
from quant_pipeline.loadtest.launch import engine_identity
from quant_pipeline.stages.chain import Chain
from quant_pipeline.stages.release import release_checkpoint
from quant_pipeline.stages.services import Services
from quant_pipeline.store.artifacts import Artifact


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

        original = _run_original(services, chain, setup["embedded"]).folder
        source, dataset, codes, export = services.inputs(chain, "dataset", "search", "export")
        layouts = chain.facts(services.store)["export"]["layouts"]
        folders = {layout: export / layout for layout in layouts.values()}
        inputs = (request, source, dataset, codes, layouts, folders, launchers, out)
        return services.gpus.run(
            lambda devices: load_test(
                *inputs, devices[0], server_devices=devices, original=original
            ),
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


def _run_original(services: Services, chain: Chain, libraries: dict[str, str]) -> Artifact:
    def make(out: Path) -> Outcome:
        from quant_pipeline.data.dataset import load_tokens
        from quant_pipeline.models.images import load_images
        from quant_pipeline.models.reference import Reference
        from quant_pipeline.models.streaming import StreamedModel

        source, dataset = services.inputs(chain, "dataset")

        def run(device: str) -> Outcome:
            model = StreamedModel(source, device, images=load_images(source, dataset))
            Reference.run(model, load_tokens(dataset, "held_out")).save(out)
            return Outcome()

        return services.on_device(chain, run)

    # Neither the format nor the budget is in the key.
    identity = {
        "version": steps.LOAD_TEST.version,
        "libraries": libraries,
        "gpu": gpu_name(chain.request.device),
        "model": services.model_key(chain),
        **chain.inputs("dataset"),
    }
    return services.build(chain, "original", identity, make)
