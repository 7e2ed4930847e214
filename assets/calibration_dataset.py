from typing import Any

import dagster as dg

from quant_pipeline.assets.metadata import figures
from quant_pipeline.assets.stage import Events, run_stage, stage_asset
from quant_pipeline.stages.chain import Chain
from quant_pipeline.stages.dataset import prepare_dataset
from quant_pipeline.store.artifacts import Store


@stage_asset()
def calibration_dataset(context: dg.AssetExecutionContext) -> Events:
    """Calibration and held-out tokens, once the request has been rehearsed.

    Pins the model's revision and freezes the request. Before any weights are fetched, the whole
    chain runs on a small random twin of the model. The formats share one set of tokens.
    """
    yield from run_stage(context, prepare_dataset, _describe)


def _describe(store: Store, chain: Chain) -> dict[str, Any]:
    return {
        **figures(chain.facts(store).get("dataset", {})),
        "calibration": ", ".join(chain.request.calibration),
        "linear_layers": len(chain.facts(store)["recipe"]["recipe"]["linears"]),
    }
