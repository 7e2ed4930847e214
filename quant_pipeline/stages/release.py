"""Publishing: the proven files, their model card and report, and the pointer to them."""

from pathlib import Path

from quant_pipeline.findings import Outcome
from quant_pipeline.stages.chain import Chain
from quant_pipeline.stages.services import Services
from quant_pipeline.stages.summary import headline_facts
from quant_pipeline.store.artifacts import Artifact
from quant_pipeline.store.files import link_tree
from quant_pipeline.store.releases import publish


def release_checkpoint(services: Services, chain: Chain) -> list[Artifact]:
    store, request = services.store, chain.request
    outcomes = chain.outcomes(store)

    def make(out: Path) -> Outcome:
        link_tree(chain.folder(store, "export"), out)
        return Outcome()

    identity = {
        "request": request.model_dump(exclude={"device", "promote"}),
        **chain.inputs("load_test"),
    }
    release = store.build("release", identity, make, resume=False)
    publish(store, request, chain.content, release, chain.keys, headline_facts(outcomes))
    return [release]
