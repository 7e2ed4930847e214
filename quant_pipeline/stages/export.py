"""The fourth stage: pack the final codes into the layouts that the engines read."""

from pathlib import Path

from quant_pipeline import steps
from quant_pipeline.findings import Outcome
from quant_pipeline.stages.chain import Chain
from quant_pipeline.stages.services import Services
from quant_pipeline.store.artifacts import Artifact


def export_checkpoint(services: Services, chain: Chain) -> list[Artifact]:
    def make(out: Path) -> Outcome:
        from quant_pipeline.export.checkpoint import export

        source, codes = services.inputs(chain, "search")
        layouts = chain.facts(services.store)["recipe"]["layouts"]
        return services.on_device(
            chain, lambda device: export(chain.request, source, codes, layouts, out, device)
        )

    identity = {
        "version": steps.EXPORT.version,
        **chain.inputs("search"),
        # Codes that are made again, after `gc` or on another device, may differ.
        "codes": services.store.content("search", chain.keys["search"]),
        **chain.options("engine", "gpu", "tp"),
    }
    return [services.build(chain, "export", identity, make)]
