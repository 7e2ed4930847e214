"""The sensor that launches runs when a watched model or its settings change."""

import json
import os
import time
from itertools import groupby

import dagster as dg

from quant_pipeline.assets.automation.launching import (
    busy_partitions,
    key_of,
    launchable,
    needs_run,
    request_runs,
)
from quant_pipeline.assets.jobs import quantize_job
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.resources.store import StoreResource
from quant_pipeline.watch.reconcile import Target, list_targets
from quant_pipeline.watch.survey import update_survey
from quant_pipeline.watch.watchlist import load_watchlist

INTERVAL_SECONDS = int(os.environ.get("QUANT_PIPELINE_SENSOR_SECONDS", 60))
# Dagster allows a tick 60 seconds. These limit the survey and the whole tick.
SURVEY_SECONDS = 20
TICK_SECONDS = 30


@dg.sensor(
    description="Launches each listed format when a watched model or its settings change.",
    job=quantize_job,
    default_status=dg.DefaultSensorStatus.RUNNING,
    minimum_interval_seconds=INTERVAL_SECONDS,
)
def new_releases(context: dg.SensorEvaluationContext, store: StoreResource) -> dg.SensorResult:
    deadline = time.monotonic() + TICK_SECONDS
    try:
        watchlist = load_watchlist()
    except Refusal as mistake:
        return dg.SensorResult(skip_reason=str(mistake))
    if not watchlist.entries:
        return dg.SensorResult(skip_reason="No models are watched.")
    artifacts = store.open()
    survey = update_survey(artifacts, watchlist, SURVEY_SECONDS)

    # The cursor maps each model to a digest of the inputs that were last handled. Run keys would
    # miss a model that returns to an earlier revision.
    handled: dict[str, str] = json.loads(context.cursor or "{}")
    busy = busy_partitions(context.instance)
    due: list[Target] = []
    listed = launchable(list_targets(watchlist, survey), context.log)
    for model, group in groupby(listed, lambda target: target.model):
        targets = list(group)
        inputs = value_digest([(target.format, target.inputs) for target in targets])[:12]
        if handled.get(model) == inputs or any(key_of(target) in busy for target in targets):
            continue
        if len(busy) + len(due) >= watchlist.max_active_runs or time.monotonic() > deadline:
            break
        due += [target for target in targets if needs_run(context.instance, artifacts, target)]
        handled[model] = inputs

    waiting = f"Nothing to launch. {len(survey.problems())} can't be used: see `list --watched`."
    return dg.SensorResult(
        run_requests=request_runs(context.instance, due),
        skip_reason=None if due else waiting if survey.problems() else "Nothing to launch.",
        cursor=json.dumps(handled, separators=(",", ":")),
    )
