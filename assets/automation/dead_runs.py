import dagster as dg

from quant_pipeline.resources.liveness import free_dead_runs


@dg.sensor(default_status=dg.DefaultSensorStatus.RUNNING, minimum_interval_seconds=30)
def dead_runs(context: dg.SensorEvaluationContext) -> dg.SkipReason:
    """Fails runs whose process has died, so that queued runs get their slots in the pool."""
    return dg.SkipReason(f"Freed the slots of {len(free_dead_runs(context.instance))} runs.")
