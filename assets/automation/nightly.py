"""The schedule that runs the reconciler with no memory, so that nothing waits for its turn."""

import dagster as dg

from quant_pipeline.assets.automation.launching import Memory
from quant_pipeline.assets.automation.reconcile import reconcile
from quant_pipeline.assets.jobs import quantize_job
from quant_pipeline.resources.store import StoreResource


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
    requests, idle = reconcile(context.instance, store.open(), Memory(), delivers=False)
    return requests or dg.SkipReason(idle)
