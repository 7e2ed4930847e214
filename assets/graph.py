"""The five assets, as the UI describes them. `stages/pipeline.py` has what they run."""

import dagster as dg

from quant_pipeline.assets.stage import Events, run_stage, stage_asset


@stage_asset
def calibration_dataset(context: dg.AssetExecutionContext) -> Events:
    """The tokenized calibration data and held-out data.

    This step pins the model's revision and freezes the request. Before any weights are fetched,
    it rehearses the whole pipeline on a small random twin of the model. All formats share the
    same tokens.
    """
    yield from run_stage(context)


@stage_asset
def calibrated_model(context: dg.AssetExecutionContext) -> Events:
    """Codes and scales for each linear layer, fitted one decoder layer at a time.

    With `bits` or `max_kl`, each layer is also quantized to the higher-precision format. An
    interrupted run resumes from its last finished layer.
    """
    yield from run_stage(context)


@stage_asset
def mixed_precision_search(context: dg.AssetExecutionContext) -> Events:
    """The format chosen for each group of fused layers within the budget, and the final codes.

    Without `bits` or `max_kl` there is nothing to search. A run with a different budget reuses
    the layers' sensitivity scores.
    """
    yield from run_stage(context)


@stage_asset
def exported_checkpoint(context: dg.AssetExecutionContext) -> Events:
    """The packed checkpoint in each layout that the chosen engines read, before it is published.

    Export only packs the final codes, so the files hold exactly the weights that were measured.
    """
    yield from run_stage(context)


@stage_asset
def engine_load_test(context: dg.AssetExecutionContext) -> Events:
    """Each engine's verdict on the export. If every check passes, the checkpoint is published.

    `ran` means that the engine generated text and agreed with the reference. `contract` means that
    the files meet the engine's known rules, but the engine isn't configured here and didn't run.
    """
    yield from run_stage(context)
