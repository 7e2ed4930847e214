"""The five assets, and what each shows in the UI. `stages/pipeline.py` has what they run."""

from typing import Any

import dagster as dg

from quant_pipeline.assets.metadata import figures, plots
from quant_pipeline.assets.result_metadata import describe_result
from quant_pipeline.assets.stage import Events, run_stage, stage_asset
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.chain import Chain


@stage_asset
def calibration_dataset(context: dg.AssetExecutionContext) -> Events:
    """The tokenized calibration data and held-out data.

    This step pins the model's revision and freezes the request. Before any weights are fetched,
    it rehearses the whole pipeline on a small random twin of the model. All formats share the
    same tokens.
    """
    yield from run_stage(context, _describe_dataset)


@stage_asset
def calibrated_model(context: dg.AssetExecutionContext) -> Events:
    """Codes and scales for each linear layer, fitted one decoder layer at a time.

    With `bits` or `max_kl`, each layer is also quantized to the higher-precision format. An
    interrupted run resumes from its last finished layer.
    """
    yield from run_stage(context, _describe_calibration)


@stage_asset
def mixed_precision_search(context: dg.AssetExecutionContext) -> Events:
    """The format chosen for each group of fused layers within the budget, and the final codes.

    Without `bits` or `max_kl` there is nothing to search. A run with a different budget reuses
    the layers' sensitivity scores.
    """
    yield from run_stage(context, _describe_search)


@stage_asset
def exported_checkpoint(context: dg.AssetExecutionContext) -> Events:
    """The packed checkpoint in each layout that the chosen engines read, before it is published.

    Export only packs the final codes, so the files hold exactly the weights that were measured.
    """
    yield from run_stage(context, _describe_export)


@stage_asset
def engine_load_test(context: dg.AssetExecutionContext) -> Events:
    """Each engine's verdict on the export. If every check passes, the checkpoint is published.

    `ran` means that the engine generated text and agreed with the reference. `contract` means that
    the files meet the engine's known rules, but the engine isn't configured here and didn't run.
    """
    yield from run_stage(context, describe_result)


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
