from collections.abc import Mapping
from typing import Any

import dagster as dg

from quant_pipeline import data, rehearsal
from quant_pipeline.assets.metadata import figures
from quant_pipeline.assets.stage import run_stage, stage_asset
from quant_pipeline.stages.chain import Chain
from quant_pipeline.stages.dataset import prepare_dataset
from quant_pipeline.store.artifacts import Artifact


@stage_asset(checks=rehearsal.CHECKS | data.CHECKS)
def calibration_dataset(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
    """Calibration and held-out tokens, once the request has been rehearsed.

    Pins the model's revision and freezes the request. Before any weights are fetched, the whole
    chain runs on a small random twin of the model. The formats share one set of tokens.
    """
    return run_stage(context, prepare_dataset, _describe)


def _describe(chain: Chain, made: Mapping[str, Artifact]) -> dict[str, Any]:
    return {
        **(figures(made["dataset"].outcome.facts) if "dataset" in made else {}),
        "calibration": ", ".join(chain.request.calibration),
        "linear_layers": len(made["recipe"].outcome.facts["recipe"]["linears"]),
    }
