"""The tags that say how a run ended.

A failed run with no status met a passing error, such as an outage, and is worth retrying.
A refusal or a failed check would only happen again.
"""

import dagster as dg

from quant_pipeline.resources.dagster_private import tag_run

STATUS_TAG = "quant-pipeline/status"
MESSAGE_TAG = "quant-pipeline/message"
REVISION_TAG = "quant-pipeline/revision"
# The run came from the command line or from Python, and not from Dagster.
TYPED_TAG = "quant-pipeline/typed"
# The names of the options that the run took from a recipe.yaml, separated by spaces.
RECORDED_TAG = "quant-pipeline/from-recipe"
# The status of a run that passed every check, and moved no pointer.
TRIAL = "trial"

# Databases index tag values, and an index entry is limited in size.
MAX_MESSAGE = 500


def record_outcome(context: dg.AssetExecutionContext, status: str | None, message: str) -> None:
    tags = {MESSAGE_TAG: " ".join(message.split())[:MAX_MESSAGE]}
    if status:
        tags[STATUS_TAG] = status
        # Also stops an instance that retries failed runs by itself.
        tags["dagster/retry_on_asset_or_op_failure"] = "false"
    tag_run(context, tags)


def forget_copied_outcome(context: dg.AssetExecutionContext) -> None:
    """A re-executed run starts with its parent's tags, and a tag can't be removed."""
    if copied := context.run.tags.keys() & {STATUS_TAG, MESSAGE_TAG}:
        tag_run(context, dict.fromkeys(copied, ""))
