"""The sensor that frees the pool slots of runs whose process has died."""

import dagster as dg

from quant_pipeline.resources.liveness import free_dead_runs


@dg.sensor(
    description="Fails runs whose process has died, so that queued runs get their slots.",
    default_status=dg.DefaultSensorStatus.RUNNING,
    minimum_interval_seconds=30,
)
def dead_runs(context: dg.SensorEvaluationContext) -> dg.SkipReason:
    return dg.SkipReason(f"Freed the slots of {len(free_dead_runs(context.instance))} runs.")
