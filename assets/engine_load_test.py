from collections.abc import Mapping
from typing import Any

import dagster as dg

from quant_pipeline import engines
from quant_pipeline.assets.exported_checkpoint import exported_checkpoint
from quant_pipeline.assets.metadata import figures
from quant_pipeline.assets.stage import run_stage, stage_asset
from quant_pipeline.stages.chain import Chain
from quant_pipeline.stages.load_test import load_test_and_publish
from quant_pipeline.store.artifacts import Artifact


@stage_asset(checks=engines.CHECKS, after=exported_checkpoint)
def engine_load_test(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
    """Each engine's verdict on the export. If every check passes, the checkpoint is published.

    `ran`: the engine generated text and agreed with the reference. `contract`: the files meet
    the engine's known rules, but it isn't configured here and didn't run.
    """
    return run_stage(context, load_test_and_publish, _describe)


def _describe(chain: Chain, made: Mapping[str, Artifact]) -> dict[str, Any]:
    facts = made["load_test"].outcome.facts
    metadata = figures(facts.get("quality") or {}) | figures(facts)
    for name, engine in facts.get("engines", {}).items():
        metadata[f"verdict/{name}"] = engine["verdict"]
        if levels := engine.get("load"):
            rows = [dg.TableRecord(figures(level)) for level in levels]
            metadata[f"load/{name}"] = dg.MetadataValue.table(rows)
    return metadata | {"published": "release" in made}
