import json
import time
from datetime import datetime
from typing import Any, Final

import dagster as dg

from quant_pipeline.assets.automation.launching import PARTITION_TAG
from quant_pipeline.assets.automation.new_releases import INTERVAL_SECONDS, TICK_SECONDS
from quant_pipeline.assets.outcomes import MESSAGE_TAG, REVISION_TAG, STATUS_TAG
from quant_pipeline.assets.partitions import parse_partition
from quant_pipeline.errors import Unavailable
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.resources.store import StoreResource
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import history
from quant_pipeline.watch.entries import comparable
from quant_pipeline.watch.survey import load_survey
from quant_pipeline.watch.watchlist import load_watchlist
from quant_pipeline.watch.webhook import is_configured, post, release_event

ENDINGS: Final = (dg.DagsterEventType.RUN_SUCCESS, dg.DagsterEventType.RUN_FAILURE)


@dg.sensor(
    description="Posts each publication and failure to QUANT_PIPELINE_WEBHOOK, if that is set.",
    default_status=dg.DefaultSensorStatus.RUNNING,
    minimum_interval_seconds=INTERVAL_SECONDS,
)
def webhook(context: dg.SensorEvaluationContext, store: StoreResource) -> dg.SensorResult:
    # Dagster's run status sensors would drop an event whose delivery failed.
    deadline, instance = time.monotonic() + TICK_SECONDS, context.instance
    if not (context.cursor and is_configured()):
        return dg.SensorResult(skip_reason="Nothing to report.", cursor=_from_now(instance))
    reported: dict[str, Any] = json.loads(context.cursor)
    status = "Up to date."
    try:
        # Each is posted once, and again only if it goes away and comes back.
        problems = {value_digest(event)[:12]: event for event in _problems(store.open())}
        told = reported["problems"] = [p for p in reported.get("problems", ()) if p in problems]
        for key, problem in problems.items():
            if key not in told and time.monotonic() < deadline:
                post(problem)
                told.append(key)
        for ending in ENDINGS:
            unseen = dg.RunStatusChangeRecordsFilter(
                ending, after_storage_id=reported[ending.value]
            )
            for record in instance.fetch_run_status_changes(unseen, 100, ascending=True).records:
                if time.monotonic() > deadline:
                    break
                if event := _describe(instance, store.open(), record.run_id):
                    post(event)
                reported[ending.value] = record.storage_id
    except Unavailable as error:
        context.log.warning(status := str(error))
    return dg.SensorResult(skip_reason=status, cursor=json.dumps(reported))


def _problems(store: Store) -> list[dict[str, Any]]:
    """What keeps runs from being launched at all."""
    try:
        watchlist = load_watchlist()
        # A pattern is expected to match some models that can't be quantized.
        named = {comparable(e.organisation if e.is_pattern else e.model) for e in watchlist.entries}
        skipped = load_survey(store).problems() if named else {}
    except Unavailable as error:
        return [{"event": "stalled", "model": None, "message": str(error)}]
    return [
        {"event": "skipped", "model": model, "message": problem}
        for model, problem in skipped.items()
        if comparable(model) in named
    ]


def _from_now(instance: dg.DagsterInstance) -> str:
    newest = {end.value: instance.fetch_run_status_changes(end, 1).records for end in ENDINGS}
    return json.dumps({end: found[0].storage_id if found else 0 for end, found in newest.items()})


def _describe(instance: dg.DagsterInstance, store: Store, run_id: str) -> dict[str, Any] | None:
    """None for other jobs' runs, and for runs that succeeded and moved no pointer."""
    record = instance.get_run_record_by_id(run_id)
    # Not told by the job's name, since a backfill runs the assets under a name of Dagster's own.
    if record is None or f"{PARTITION_TAG}/format" not in (run := record.dagster_run).tags:
        return None
    model, format = parse_partition(run.tags[PARTITION_TAG])
    event = {"model": model, "format": format, "revision": run.tags.get(REVISION_TAG)}
    event["run_id"] = run_id
    if not run.is_success:
        message = run.tags.get(MESSAGE_TAG) or "It was cut short by a crash."
        return {"event": run.tags.get(STATUS_TAG) or "interrupted", "message": message, **event}
    for release in reversed(history(store, model, format)):
        moved = datetime.fromisoformat(release.time).timestamp()
        if int(record.start_time or 0) <= moved <= (record.end_time or 0):
            return release_event("published", release) | {"run_id": run_id}
    return None
