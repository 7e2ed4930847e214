"""The tags that say how a run ended.

A failed run with no status met a passing error, such as an outage, and is worth retrying.
A refusal or a failed check would only happen again.
"""

import os
import socket

import dagster as dg

from quant_pipeline.result import Status

STATUS_TAG = "quant-pipeline/status"
MESSAGE_TAG = "quant-pipeline/message"
REVISION_TAG = "quant-pipeline/revision"
HOST_TAG = "quant-pipeline/host"
PID_TAG = "quant-pipeline/pid"

# Databases index tag values, and an index entry is limited in size.
MAX_MESSAGE = 500


def whereabouts() -> dict[str, str]:
    """Tags by which a later run can tell that this one was killed, and free its pool slot."""
    return {HOST_TAG: socket.gethostname(), PID_TAG: str(os.getpid())}


def record_outcome(context: dg.AssetExecutionContext, status: Status, message: str) -> None:
    tags = {STATUS_TAG: status, MESSAGE_TAG: " ".join(message.split())[:MAX_MESSAGE]}
    if status != "published":
        tags["dagster/retry_on_asset_or_op_failure"] = "false"
    context.instance.add_run_tags(context.run.run_id, tags)
