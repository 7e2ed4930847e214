from collections.abc import Mapping
from typing import Any

import dagster as dg

from quant_pipeline import search
from quant_pipeline.assets.calibrated_model import calibrated_model
from quant_pipeline.assets.metadata import figures
from quant_pipeline.assets.stage import run_stage, stage_asset
from quant_pipeline.stages.chain import Chain
from quant_pipeline.stages.search import search_plan
from quant_pipeline.store.artifacts import Artifact


@stage_asset(checks=search.CHECKS, after=calibrated_model)
def mixed_precision_search(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
    """A format for each group of fused layers, within the budget, and the final codes.

    With neither `bits` nor `max_kl` the plan is uniform. Another budget reuses the scores.
    """
    return run_stage(context, search_plan, _describe)


def _describe(chain: Chain, made: Mapping[str, Artifact]) -> dict[str, Any]:
    return figures(made["search"].outcome.facts) if "search" in made else {}
