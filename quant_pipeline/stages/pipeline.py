"""A whole run, from a resolved request to a published release.

`resolve.start_chain` turns a model, a format and some options into the request that every step
follows. `run_asset` then runs the steps in the order of `schema.steps.STEPS`, and each step adds
its artifacts to the chain. Dagster calls it once for each of the five assets.
"""

from collections.abc import Callable

from quant_pipeline.release.publish import release_checkpoint
from quant_pipeline.schema import steps
from quant_pipeline.stages.calibration import calibrate_model
from quant_pipeline.stages.dataset import prepare_dataset
from quant_pipeline.stages.export import export_checkpoint
from quant_pipeline.stages.load_test import load_test_export
from quant_pipeline.stages.rehearsal import check_request
from quant_pipeline.stages.search import search_plan
from quant_pipeline.stages.services import Services
from quant_pipeline.stages.tasks import score_tasks
from quant_pipeline.store.artifacts import Artifact
from quant_pipeline.store.chain import Chain

STAGES: dict[steps.Step, Callable[[Services, Chain], list[Artifact]]] = {
    # Refuse what can't work, and run the later steps on a small twin. No weights are fetched yet.
    steps.REHEARSAL: check_request,
    # Tokenize the calibration data and the held-out data.
    steps.DATA: prepare_dataset,
    # Fit codes and scales, one decoder layer at a time.
    steps.CALIBRATION: calibrate_model,
    # Choose each layer's format within the budget, if there is one.
    steps.SEARCH: search_plan,
    # Pack the codes into the layout that each engine reads, and check the files.
    steps.EXPORT: export_checkpoint,
    # Load the files in each engine, and compare its output with the calibrated model's.
    steps.LOAD_TEST: load_test_export,
    # Score the original and the checkpoint on any lm-eval tasks.
    steps.TASKS: score_tasks,
    # Assemble the release, apply the gates, deliver it and move the published pointer.
    steps.PUBLISHING: lambda services, chain: release_checkpoint(
        services.store, chain, services.gpus.lease
    ),
}


def run_asset(services: Services, chain: Chain, asset: str) -> list[Artifact]:
    """Run one asset's steps and return their artifacts, stopping at the first that fails."""
    artifacts: list[Artifact] = []
    for step in steps.of_asset(asset):
        artifacts += STAGES[step](services, chain.extended(artifacts))
        if not artifacts[-1].outcome.passed:
            break
    return artifacts
