from typing import Any

import dagster as dg

from quant_pipeline.assets.exported_checkpoint import exported_checkpoint
from quant_pipeline.assets.metadata import plots, table
from quant_pipeline.assets.stage import Events, run_stage, stage_asset
from quant_pipeline.report.figures import headline_numbers
from quant_pipeline.stages.chain import Chain
from quant_pipeline.stages.load_test import load_test_and_publish
from quant_pipeline.stages.reports import report_url
from quant_pipeline.store.artifacts import Store


@stage_asset(after=exported_checkpoint)
def engine_load_test(context: dg.AssetExecutionContext) -> Events:
    """Each engine's verdict on the export. If every check passes, the checkpoint is published.

    `ran`: the engine generated text and agreed with the reference. `contract`: the files meet
    the engine's known rules, but it isn't configured here and didn't run.
    """
    yield from run_stage(context, load_test_and_publish, _describe)


def _describe(store: Store, chain: Chain) -> dict[str, Any]:
    facts = chain.facts(store)
    metadata: dict[str, Any] = {"published": chain.is_published(store), **headline_numbers(facts)}
    for name, engine in facts["load_test"]["engines"].items():
        metadata[f"verdict/{name}"] = engine["verdict"]
        if levels := engine.get("load"):
            metadata[f"load/{name}"] = table(levels)
    report = dg.MetadataValue.path(report_url(store, chain))
    return metadata | {"report": report} | plots(store, chain)
