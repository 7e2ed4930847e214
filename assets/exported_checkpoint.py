from typing import Any

import dagster as dg

from quant_pipeline.assets.metadata import figures
from quant_pipeline.assets.mixed_precision_search import mixed_precision_search
from quant_pipeline.assets.stage import Events, run_stage, stage_asset
from quant_pipeline.stages.chain import Chain
from quant_pipeline.stages.export import export_checkpoint
from quant_pipeline.store.artifacts import Store


@stage_asset(after=mixed_precision_search)
def exported_checkpoint(context: dg.AssetExecutionContext) -> Events:
    """The packed files, in each layout that the chosen engines read. Not yet published.

    Export only repacks the final codes, so what was measured is what ships.
    """
    yield from run_stage(context, export_checkpoint, _describe)


def _describe(store: Store, chain: Chain) -> dict[str, Any]:
    facts = chain.facts(store).get("export", {})
    layouts = {f"layout/{engine}": layout for engine, layout in facts["layouts"].items()}
    return figures(facts) | layouts
