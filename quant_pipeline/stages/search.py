"""The search stage, which chooses the format of each group of fused layers."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from quant_pipeline.process import libraries
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.stages.keys import READS
from quant_pipeline.stages.services import Services
from quant_pipeline.store.artifacts import Artifact
from quant_pipeline.store.chain import Chain


def search_plan(services: Services, chain: Chain, aim: float | None = None) -> list[Artifact]:
    """Score the layers' sensitivity and choose a plan, which is uniform if there is no budget.

    `aim` is a lower KL to aim for than `max_kl`, after an engine found the first plan too lossy.
    """
    if not chain.request.has_budget:
        return [_choose(services, chain, None, None)]
    scores = _score(services, chain)
    if not scores.outcome.passed:
        return [scores]
    return [scores, _choose(services, chain.extended([scores]), scores, aim)]


def _score(services: Services, chain: Chain) -> Artifact:
    def make(out: Path) -> Outcome:
        from quant_pipeline.search.scores import score

        source, dataset, codes = services.inputs(chain, "dataset", "calibration")
        # ModelOpt's scorer holds the whole model on one device.
        run = services.on_ranks if chain.request.scorer == "streamed" else services.on_device
        return run(chain, partial(score, chain.request, source, dataset, codes, out))

    reads = READS["scores"]
    if chain.request.scorer != "streamed":
        reads = replace(reads, libraries=reads.libraries + libraries.AUTO_QUANTIZE, ranks=False)
    return services.build(chain, "scores", {}, make, resume=True, reads=reads)


def _choose(
    services: Services, chain: Chain, scores: Artifact | None, aim: float | None
) -> Artifact:
    def make(out: Path) -> Outcome:
        from quant_pipeline.search.search import search

        source, dataset, codes = services.inputs(chain, "dataset", "calibration")
        folder = scores.folder if scores else None
        run = services.on_ranks if scores else services.on_device
        return run(
            chain, partial(search, chain.request, source, dataset, codes, folder, out, aim=aim)
        )

    # A uniform plan only links to the calibrated codes, so the device is not in its key.
    reads = replace(READS["search"], device=scores is not None)
    return services.build(chain, "search", {"aim": aim}, make, resume=True, reads=reads)
