"""The sensor that runs the reconciler."""

import os

import dagster as dg
from pydantic import ValidationError

from quant_pipeline.assets.automation.launching import Memory
from quant_pipeline.assets.automation.reconcile import reconcile
from quant_pipeline.assets.delivery_job import deliver_job
from quant_pipeline.assets.jobs import quantize_job
from quant_pipeline.resources.store import StoreResource

INTERVAL_SECONDS = int(os.environ.get("QUANT_PIPELINE_SENSOR_SECONDS", 60))


@dg.sensor(
    description="Launches each listed format that is not published, and makes the outputs and "
    "the assets follow the published pointers.",
    jobs=[quantize_job, deliver_job],
    default_status=dg.DefaultSensorStatus.RUNNING,
    minimum_interval_seconds=INTERVAL_SECONDS,
)
def new_releases(context: dg.SensorEvaluationContext, store: StoreResource) -> dg.SensorResult:
    try:
        memory = Memory.model_validate_json(context.cursor or "{}")
    except ValidationError:  # The UI lets anyone edit a cursor.
        memory = Memory()
    requests, idle = reconcile(context.instance, store.open(), memory)
    return dg.SensorResult(
        run_requests=requests,
        skip_reason=None if requests else idle,
        cursor=memory.model_dump_json(),
    )
