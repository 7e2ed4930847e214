from typing import Any

import dagster as dg

from quant_pipeline.assets.calibrated_model import calibrated_model
from quant_pipeline.assets.metadata import figures, plots
from quant_pipeline.assets.stage import Events, run_stage, stage_asset
from quant_pipeline.stages.chain import Chain
from quant_pipeline.stages.search import search_plan
from quant_pipeline.store.artifacts import Store


@stage_asset(after=calibrated_model)
def mixed_precision_search(context: dg.AssetExecutionContext) -> Events:
    """A format for each group of fused layers, within the budget, and the final codes.

    With neither `bits` nor `max_kl` the plan is uniform. Another budget reuses the scores.
    """
    yield from run_stage(context, search_plan, _describe)


def _describe(store: Store, chain: Chain) -> dict[str, Any]:
    facts = chain.facts(store).get("search", {})
    shares = {f"share/{format}": share for format, share in facts.get("formats", {}).items()}
    # A uniform plan has nothing to plot.
    return figures(facts) | shares | (plots(store, chain) if "curve" in facts else {})
