"""Every use of Dagster outside its `@public` API. Review this file when upgrading Dagster."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dagster as dg
from dagster._core.execution.plan.instance_concurrency_context import InstanceConcurrencyContext
from dagster._core.storage.event_log.sql_event_log import SqlEventLogStorage

POLL_SECONDS = 0.5
# Capturing a step's output would take the terminal away from the progress bars.
NO_COMPUTE_LOGS = {
    "module": "dagster._core.storage.noop_compute_log_manager",
    "class": "NoOpComputeLogManager",
}


def sleep_between_claims() -> None:
    """Make a step sleep between attempts to claim a pool slot.

    Dagster 1.13 sleeps for min(0, its interval), so a waiting step would use a whole core.
    """
    InstanceConcurrencyContext.interval_to_next_pending_claim_check = (  # type: ignore[method-assign]
        lambda self: POLL_SECONDS
    )


def assign_idle_slots(instance: dg.DagsterInstance) -> None:
    """Give each pool's free slot to the step that is first in its queue.

    Dagster 1.13 does so only at the moment when a slot is freed. A step that finds the pool full,
    and joins the queue just after that moment, would wait for ever.
    """
    events = instance.event_log_storage
    if isinstance(events, SqlEventLogStorage) and events.supports_global_concurrency_limits:
        pools = events.get_concurrency_keys()
        events.assign_pending_steps([*filter(events.has_unassigned_slots, pools)])


def allow_unreported_checks(context: dg.AssetExecutionContext) -> None:
    """Silence Dagster's two complaints, on standard error and in the log, about skipped checks."""
    logging.getLogger("dagster._core.execution.plan.active").setLevel(logging.ERROR)
    context.log.addFilter(lambda record: "did not yield or return expected" not in str(record.msg))


def slot_holders(instance: dg.DagsterInstance) -> set[str]:
    """Return the ids of runs that hold or await a pool slot. No public API reads or frees slots."""
    events = instance.event_log_storage
    return events.get_concurrency_run_ids() if events.supports_global_concurrency_limits else set()


def free_slots(instance: dg.DagsterInstance, run_id: str) -> None:
    instance.event_log_storage.free_concurrency_slots_for_run(run_id)


def give_back_slot(context: dg.AssetExecutionContext) -> None:
    """Free the pool slot that Dagster claimed for the whole of this step."""
    events = context.instance.event_log_storage
    if events.supports_global_concurrency_limits:
        events.free_concurrency_slot_for_step(context.run.run_id, _step_key(context))


@contextmanager
def pool_slot(context: dg.AssetExecutionContext, pool: str) -> Iterator[None]:
    """Wait for a slot in the pool, and hold it for a part of this step."""
    step = _step_key(context)
    with InstanceConcurrencyContext(context.instance, context.run) as slots:
        # Work that has begun goes ahead of the steps that wait to begin.
        if not slots.claim(pool, step, step_priority=1):
            context.log.info(f"Waiting for a slot in the {pool} pool.")
            while not slots.claim(pool, step, step_priority=1):
                time.sleep(POLL_SECONDS)
        try:
            yield
        finally:
            slots.free_step(step)


def _step_key(context: dg.AssetExecutionContext) -> str:
    return context.get_step_execution_context().step.key


def fail_run(instance: dg.DagsterInstance, run: dg.DagsterRun, message: str) -> None:
    """Mark a dead run as failed. Normally only the run's process or its launcher does that."""
    instance.report_run_failed(run, message)


def write_value(instance: dg.DagsterInstance, key: str, value: Any) -> None:
    """Store a JSON value in the instance's key-value storage.

    A run tag won't do: writing one rewrites the whole run, and would race with the step's tags.
    """
    instance.daemon_cursor_storage.set_cursor_values({key: json.dumps(value)})


def read_value(instance: dg.DagsterInstance, key: str) -> Any:
    return json.loads(instance.daemon_cursor_storage.get_cursor_values({key}).get(key, "null"))


def tag_run(
    context: dg.AssetExecutionContext | dg.OpExecutionContext, tags: dict[str, str]
) -> None:
    """Add tags to the current run.

    The public API sets tags only at launch, before the run's revision and outcome are known.
    """
    context.instance.add_run_tags(context.run.run_id, tags)


def materializations(instance: dg.DagsterInstance, run_id: str) -> dict[str, dict[str, Any]]:
    """Return the metadata of a run's materializations, in order. No public query filters by run."""
    events = instance.all_logs(run_id, of_type=dg.DagsterEventType.ASSET_MATERIALIZATION)
    found: dict[str, dict[str, Any]] = {}
    for record in filter(None, (event.asset_materialization for event in events)):
        # A corrected plan is a second event on its assets, which keeps the first one's timings.
        values = {key: entry.value for key, entry in record.metadata.items()}
        found.setdefault(record.asset_key.to_user_string(), {}).update(values)
    return found


def failure_details(event: dg.DagsterEvent) -> tuple[Any, dict[str, Any]]:
    """Return a failure event's serialized error, if any, and the metadata of its `Failure`."""
    failure = getattr(event.event_specific_data, "user_failure_data", None)
    metadata = {key: entry.value for key, entry in failure.metadata.items()} if failure else {}
    return getattr(event.event_specific_data, "error", None), metadata
