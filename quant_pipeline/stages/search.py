"""The third stage: choose each group's format."""

from functools import partial
from pathlib import Path

from quant_pipeline import steps
from quant_pipeline.findings import Outcome
from quant_pipeline.stages.chain import Chain
from quant_pipeline.stages.services import Services
from quant_pipeline.store.artifacts import Artifact


def search_plan(services: Services, chain: Chain, aim: float | None = None) -> list[Artifact]:
    """Without a budget there is nothing to score, and the plan is uniform."""
    if not chain.request.has_budget:
        return [_choose(services, chain, None, None)]
    scores = _score(services, chain)
    if not scores.outcome.passed:
        return [scores]
    return [scores, _choose(services, chain, scores, aim)]


def _score(services: Services, chain: Chain) -> Artifact:
    def make(out: Path) -> Outcome:
        from quant_pipeline.search.scores import score

        source, dataset, codes = services.inputs(chain, "dataset", "calibration")
        # ModelOpt's scorer holds the whole model on one device.
        run = services.on_ranks if chain.request.scorer == "streamed" else services.on_device
        return run(chain, partial(score, chain.request, source, dataset, codes, out))

    identity = {
        "version": steps.SEARCH.version,
        **chain.inputs("calibration"),
        **chain.options("scorer"),
    }
    return services.build(chain, "scores", identity, make, resume=True)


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

    identity = {
        "version": steps.SEARCH.version,
        "scores": scores.key if scores else None,
        **chain.inputs("calibration"),
        **chain.options("bits", "max_kl"),
        **({"aim": aim} if chain.request.max_kl else {}),
    }
    return services.build(chain, "search", identity, make, resume=True)
