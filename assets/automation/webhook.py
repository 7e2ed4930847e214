"""The sensor that posts each publication and failure to the webhook."""

import json
import time
from datetime import datetime
from typing import Any, Final

import dagster as dg

from quant_pipeline.assets.automation.launching import PARTITION_TAG
from quant_pipeline.assets.automation.new_releases import INTERVAL_SECONDS
from quant_pipeline.assets.automation.reconcile import TICK_SECONDS
from quant_pipeline.assets.outcomes import CRASHED, MESSAGE_TAG, REVISION_TAG, STATUS_TAG
from quant_pipeline.assets.partitions import parse_partition
from quant_pipeline.errors import Unavailable
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.resources.store import StoreResource
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import history
from quant_pipeline.watch.trouble import current_trouble
from quant_pipeline.watch.webhook import is_configured, post, release_event

ENDINGS: Final = (dg.DagsterEventType.RUN_SUCCESS, dg.DagsterEventType.RUN_FAILURE)


@dg.sensor(
    description="Posts each publication and failure to QUANT_PIPELINE_WEBHOOK, if that is set.",
    default_status=dg.DefaultSensorStatus.RUNNING,
    minimum_interval_seconds=INTERVAL_SECONDS,
)
def webhook(context: dg.SensorEvaluationContext, store: StoreResource) -> dg.SensorResult:
    # This is a plain sensor because a run status sensor would drop an event that failed to post.
    deadline, instance = time.monotonic() + TICK_SECONDS, context.instance
    if not (context.cursor and is_configured()):
        return dg.SensorResult(
            skip_reason="Nothing to report.", cursor=_cursor_at_present(instance)
        )
    reported: dict[str, Any] = json.loads(context.cursor)
    status = "Up to date."
    try:
        # A problem is posted once, and again only if it goes away and comes back.
        problems = {value_digest(event)[:12]: event for event in _problems(store.open())}
        posted = reported["problems"] = [p for p in reported.get("problems", ()) if p in problems]
        for key, problem in problems.items():
            if key not in posted and time.monotonic() < deadline:
                post(problem)
                posted.append(key)
        for ending in ENDINGS:
            unseen = dg.RunStatusChangeRecordsFilter(
                ending, after_storage_id=reported[ending.value]
            )
            for record in instance.fetch_run_status_changes(unseen, 100, ascending=True).records:
                if time.monotonic() > deadline:
                    break
                if event := _event_of_run(instance, store.open(), record.run_id):
                    post(event)
                reported[ending.value] = record.storage_id
    except Unavailable as error:
        context.log.warning(status := str(error))
    return dg.SensorResult(skip_reason=status, cursor=json.dumps(reported))


def _problems(store: Store) -> list[dict[str, Any]]:
    """Return an event for each problem that no run reports."""
    return [
        {"event": trouble.kind, "model": trouble.model, "message": trouble.message}
        | ({"format": trouble.format} if trouble.format else {})
        for trouble in current_trouble(store)
        if trouble.kind != "unpublished"
    ]


def _cursor_at_present(instance: dg.DagsterInstance) -> str:
    """Return a cursor that skips every run that has already ended."""
    newest = {end.value: instance.fetch_run_status_changes(end, 1).records for end in ENDINGS}
    return json.dumps({end: found[0].storage_id if found else 0 for end, found in newest.items()})


def _event_of_run(instance: dg.DagsterInstance, store: Store, run_id: str) -> dict[str, Any] | None:
    """Return a finished run's event, or None if the run isn't ours or published nothing new."""
    record = instance.get_run_record_by_id(run_id)
    # Our runs are recognized by a tag, because Dagster runs backfills under its own job name.
    if record is None or f"{PARTITION_TAG}/format" not in (run := record.dagster_run).tags:
        return None
    model, format = parse_partition(run.tags[PARTITION_TAG])
    event = {"model": model, "format": format, "revision": run.tags.get(REVISION_TAG)}
    event["run_id"] = run_id
    if not run.is_success:
        message = run.tags.get(MESSAGE_TAG) or CRASHED
        return {"event": run.tags.get(STATUS_TAG) or "interrupted", "message": message, **event}
    for release in reversed(history(store, model, format)):
        published_at = datetime.fromisoformat(release.time).timestamp()
        if int(record.start_time or 0) <= published_at <= (record.end_time or 0):
            return release_event("published", release) | {"run_id": run_id}
    return None
