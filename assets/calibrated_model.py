from typing import Any

import dagster as dg

from quant_pipeline.assets.calibration_dataset import calibration_dataset
from quant_pipeline.assets.metadata import figures
from quant_pipeline.assets.stage import Events, run_stage, stage_asset
from quant_pipeline.stages.calibration import calibrate_model
from quant_pipeline.stages.chain import Chain
from quant_pipeline.store.artifacts import Store


@stage_asset(after=calibration_dataset)
def calibrated_model(context: dg.AssetExecutionContext) -> Events:
    """Codes and scales for each linear layer, fitted one decoder layer at a time.

    With a budget it also holds those of the wider format. An interrupted run resumes from its
    last finished layer.
    """
    yield from run_stage(context, calibrate_model, _describe)


def _describe(store: Store, chain: Chain) -> dict[str, Any]:
    return {"method": chain.request.method, **figures(chain.facts(store).get("calibration", {}))}
