"""The schedule that retries transient failures and runs whatever is listed but not published."""

import random
import time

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
from quant_pipeline.resources.dagster_private import unsuccessful_partitions
from quant_pipeline.resources.store import StoreResource
from quant_pipeline.watch.deadlines import within
from quant_pipeline.watch.reconcile import list_targets
from quant_pipeline.watch.survey import update_survey
from quant_pipeline.watch.watchlist import load_watchlist

# Dagster allows a tick 60 seconds. These limit the survey and the whole tick.
SURVEY_SECONDS = 15
TICK_SECONDS = 40


@dg.schedule(
    description="Runs what is listed and not published, unless it was refused or failed a check.",
    job=quantize_job,
    cron_schedule="0 2 * * *",
    execution_timezone="UTC",
    default_status=dg.DefaultScheduleStatus.RUNNING,
)
def nightly(
    context: dg.ScheduleEvaluationContext, store: StoreResource
) -> list[dg.RunRequest] | dg.SkipReason:
    deadline, instance = time.monotonic() + TICK_SECONDS, context.instance
    try:
        watchlist = load_watchlist()
    except Refusal as mistake:
        return dg.SkipReason(str(mistake))
    if not watchlist.entries:
        return dg.SkipReason("No models are watched.")
    artifacts = store.open()
    survey = update_survey(artifacts, watchlist, SURVEY_SECONDS)
    busy = busy_partitions(instance)
    listed = launchable(list_targets(watchlist, survey), context.log)
    idle = [target for target in listed if key_of(target) not in busy]

    failed = unsuccessful_partitions(instance)
    # One tick can't check a very long list, so failures go first and the rest in random order.
    idle.sort(key=lambda target: (key_of(target) not in failed, random.random()))
    checked = within(deadline, lambda target: needs_run(instance, artifacts, target), idle)
    due = [target for target, needed in checked if needed]

    # Retries were admitted once already, so `max_active_runs` holds back only new work.
    retries = [target for target in due if key_of(target) in failed]
    free_slots = max(0, watchlist.max_active_runs - len(busy) - len(retries))
    chosen = retries + [target for target in due if key_of(target) not in failed][:free_slots]
    return request_runs(instance, chosen, keyed=True) or dg.SkipReason("Nothing to launch.")
