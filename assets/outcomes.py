"""The tags that say how a run ended.

A failed run with no status tag hit a transient error, such as an outage, and is worth retrying.
A refusal or a failed check gets a status, because a retry would end the same way.
"""

import dagster as dg

from quant_pipeline.resources.dagster_private import tag_run

STATUS_TAG = "quant-pipeline/status"
MESSAGE_TAG = "quant-pipeline/message"
REVISION_TAG = "quant-pipeline/revision"
# Marks a run that was started from the command line or the Python API, and not by Dagster.
TYPED_TAG = "quant-pipeline/typed"
# The names of the options that the run took from a recipe.yaml, separated by spaces.
RECORDED_TAG = "quant-pipeline/from-recipe"
# The status of a run that passed every check but moved no published pointer.
TRIAL = "trial"
# What is said of a failed run that left no message.
CRASHED = "It was cut short by a crash."

# Databases index tag values, and an index entry is limited in size.
MAX_MESSAGE_LENGTH = 500


def record_outcome(
    context: dg.AssetExecutionContext | dg.OpExecutionContext, status: str | None, message: str
) -> None:
    tags = {MESSAGE_TAG: " ".join(message.split())[:MAX_MESSAGE_LENGTH]}
    if status:
        tags[STATUS_TAG] = status
        # This also prevents a retry on an instance that retries failed runs automatically.
        tags["dagster/retry_on_asset_or_op_failure"] = "false"
    tag_run(context, tags)


def forget_copied_outcome(context: dg.AssetExecutionContext) -> None:
    """Blank the outcome tags that a re-executed run inherits. Dagster can't remove a tag."""
    if copied := context.run.tags.keys() & {STATUS_TAG, MESSAGE_TAG}:
        tag_run(context, dict.fromkeys(copied, ""))
