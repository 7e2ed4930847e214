"""The export stage, which packs the final codes into the layouts that the engines read."""

from pathlib import Path

from quant_pipeline.checkpoint.file_names import is_card_or_licence
from quant_pipeline.checkpoint.source_files import local_files
from quant_pipeline.fs.digests import file_digest
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.stages.services import Services
from quant_pipeline.store.artifacts import Artifact
from quant_pipeline.store.chain import Chain


def export_checkpoint(services: Services, chain: Chain) -> list[Artifact]:
    layouts = chain.facts(services.store)["recipe"]["layouts"]

    def make(out: Path) -> Outcome:
        from quant_pipeline.export.checkpoint import export

        source, codes = services.inputs(chain, "search")
        return services.on_device(
            chain, lambda device: export(chain.request, source, codes, layouts, out, device)
        )

    # The export copies the model card and licence, which the model's digest doesn't cover.
    config = services.hub.fetch_config(chain.model)
    documents = filter(is_card_or_licence, local_files(config).others)
    identity = {
        "layouts": layouts,
        "card_and_licence": {name: file_digest(config / name) for name in documents},
    }
    return [services.build(chain, "export", identity, make)]
