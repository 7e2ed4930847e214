"""The five assets, in order, and what each shows in the UI."""

from typing import Any

import dagster as dg

from quant_pipeline.assets.metadata import figures, plots
from quant_pipeline.assets.result_metadata import describe_result
from quant_pipeline.assets.stage import Events, run_stage, stage_asset
from quant_pipeline.stages.calibration import calibrate_model
from quant_pipeline.stages.chain import Chain
from quant_pipeline.stages.dataset import prepare_dataset
from quant_pipeline.stages.export import export_checkpoint
from quant_pipeline.stages.load_test import load_test_and_publish
from quant_pipeline.stages.search import search_plan
from quant_pipeline.store.artifacts import Store


@stage_asset()
def calibration_dataset(context: dg.AssetExecutionContext) -> Events:
    """Calibration and held-out tokens, once the request has been rehearsed.

    Pins the model's revision and freezes the request. Before any weights are fetched, the whole
    chain runs on a small random twin of the model. The formats share one set of tokens.
    """
    yield from run_stage(context, prepare_dataset, _describe_dataset)


@stage_asset(after=calibration_dataset)
def calibrated_model(context: dg.AssetExecutionContext) -> Events:
    """Codes and scales for each linear layer, fitted one decoder layer at a time.

    With a budget it also holds those of the wider format. An interrupted run resumes from its
    last finished layer.
    """
    yield from run_stage(context, calibrate_model, _describe_calibration)


@stage_asset(after=calibrated_model)
def mixed_precision_search(context: dg.AssetExecutionContext) -> Events:
    """A format for each group of fused layers, within the budget, and the final codes.

    With neither `bits` nor `max_kl` the plan is uniform. Another budget reuses the scores.
    """
    yield from run_stage(context, search_plan, _describe_search)


@stage_asset(after=mixed_precision_search)
def exported_checkpoint(context: dg.AssetExecutionContext) -> Events:
    """The packed files, in each layout that the chosen engines read. Not yet published.

    Export only repacks the final codes, so what was measured is what ships.
    """
    yield from run_stage(context, export_checkpoint, _describe_export)


@stage_asset(after=exported_checkpoint)
def engine_load_test(context: dg.AssetExecutionContext) -> Events:
    """Each engine's verdict on the export. If every check passes, the checkpoint is published.

    `ran`: the engine generated text and agreed with the reference. `contract`: the files meet
    the engine's known rules, but it isn't configured here and didn't run.
    """
    yield from run_stage(context, load_test_and_publish, describe_result)


def _describe_dataset(store: Store, chain: Chain) -> dict[str, Any]:
    return {
        **figures(chain.facts(store).get("dataset", {})),
        "calibration": ", ".join(chain.request.calibration),
        "linear_layers": len(chain.facts(store)["recipe"]["recipe"]["linears"]),
    }


def _describe_calibration(store: Store, chain: Chain) -> dict[str, Any]:
    return {"method": chain.request.method, **figures(chain.facts(store).get("calibration", {}))}


def _describe_search(store: Store, chain: Chain) -> dict[str, Any]:
    facts = chain.facts(store).get("search", {})
    shares = {f"share/{format}": share for format, share in facts.get("formats", {}).items()}
    # A uniform plan has nothing to plot.
    return figures(facts) | shares | (plots(store, chain) if "curve" in facts else {})


def _describe_export(store: Store, chain: Chain) -> dict[str, Any]:
    facts = chain.facts(store).get("export", {})
    layouts = {f"layout/{engine}": layout for engine, layout in facts["layouts"].items()}
    return figures(facts) | layouts
