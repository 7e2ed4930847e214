"""Every use of Dagster that its `@public` API doesn't cover. Review it with each new Dagster."""

import json
import logging
from typing import Any

import dagster as dg
from dagster._core.execution.plan.instance_concurrency_context import InstanceConcurrencyContext
from dagster._core.storage.event_log.schema import AssetCheckExecutionsTable
from dagster._core.storage.runs.schema import RunsTable

POLL_SECONDS = 0.5
# Capturing a step's output would take the terminal away from the progress bars.
NO_COMPUTE_LOGS = {
    "module": "dagster._core.storage.noop_compute_log_manager",
    "class": "NoOpComputeLogManager",
}


def sleep_between_claims() -> None:
    """A step that waits for a slot would burn a core: Dagster 1.13 sleeps min(0, its interval)."""
    InstanceConcurrencyContext.interval_to_next_pending_claim_check = (  # type: ignore[method-assign]
        lambda self: POLL_SECONDS
    )


def allow_unreported_checks() -> None:
    """Dagster warns on standard error of each blocking check that a run had no cause to make."""
    logging.getLogger("dagster._core.execution.plan.active").setLevel(logging.ERROR)


def slot_holders(instance: dg.DagsterInstance) -> set[str]:
    """The runs that hold or await a slot. The public API can neither see a pool nor free it."""
    events = instance.event_log_storage
    return events.get_concurrency_run_ids() if events.supports_global_concurrency_limits else set()


def free_slots(instance: dg.DagsterInstance, run_id: str) -> None:
    instance.event_log_storage.free_concurrency_slots_for_run(run_id)


def fail_run(instance: dg.DagsterInstance, run: dg.DagsterRun, message: str) -> None:
    """Only a run's own process or its launcher is meant to end it, and a dead run has neither."""
    instance.report_run_failed(run, message)


def write_note(instance: dg.DagsterInstance, key: str, note: Any) -> None:
    """Not a run tag: writing one rewrites the whole run, and would race with a step's own tags."""
    instance.daemon_cursor_storage.set_cursor_values({key: json.dumps(note)})


def read_note(instance: dg.DagsterInstance, key: str) -> Any:
    return json.loads(instance.daemon_cursor_storage.get_cursor_values({key}).get(key, "null"))


def tag_run(context: dg.AssetExecutionContext, tags: dict[str, str]) -> None:
    """Publicly, tags are fixed at launch, before a run's revision and outcome are known."""
    context.instance.add_run_tags(context.run.run_id, tags)


def list_under_job(context: dg.AssetExecutionContext, job: str) -> None:
    """Lineage and backfills launch under a hidden job. Only the column that lists go by changes."""
    storage: Any = context.instance.run_storage
    if context.run.job_name.startswith("__ASSET_JOB") and hasattr(storage, "connect"):
        own = RunsTable.update().where(RunsTable.c.run_id == context.run.run_id)
        with storage.connect() as connection:
            connection.execute(own.values(pipeline_name=job))


def withdraw_unreported_checks(
    context: dg.AssetExecutionContext, results: list[dg.AssetCheckResult]
) -> None:
    """In a run that is about to fail, Dagster would show every check that it planned as failed."""
    storage: Any = context.instance.event_log_storage
    if not getattr(storage, "supports_asset_checks", False):
        return
    column = AssetCheckExecutionsTable.c
    unreported = AssetCheckExecutionsTable.delete().where(
        column.run_id == context.run.run_id,
        column.execution_status == "PLANNED",
        column.check_name.not_in([result.check_name for result in results]),
    )
    with storage.index_connection() as connection:
        connection.execute(unreported)


def materializations(instance: dg.DagsterInstance, run_id: str) -> dict[str, dict[str, Any]]:
    """The metadata of each asset that a run has made, in order. No public query filters by run."""
    events = instance.all_logs(run_id, of_type=dg.DagsterEventType.ASSET_MATERIALIZATION)
    return {
        made.asset_key.to_user_string(): {key: entry.value for key, entry in made.metadata.items()}
        for event in events
        if (made := event.asset_materialization)
    }


def failure_details(event: dg.DagsterEvent) -> tuple[Any, dict[str, Any]]:
    """A failure's serialized error, if any, and the metadata of the `Failure` that was raised."""
    failure = getattr(event.event_specific_data, "user_failure_data", None)
    metadata = {key: entry.value for key, entry in failure.metadata.items()} if failure else {}
    return getattr(event.event_specific_data, "error", None), metadata


def unsuccessful_partitions(instance: dg.DagsterInstance) -> set[str]:
    """Judged by their latest runs. The public query loads every run, which can outlast a tick."""
    latest = instance.get_run_partition_data(dg.RunsFilter())
    return {run.partition for run in latest if run.status != dg.DagsterRunStatus.SUCCESS}
