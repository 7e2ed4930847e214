"""The sensor that fails for as long as anything keeps the watch list from being followed."""

import dagster as dg

from quant_pipeline.assets.automation.new_releases import INTERVAL_SECONDS
from quant_pipeline.resources.store import StoreResource
from quant_pipeline.watch.trouble import current_trouble

ALL_WELL = "Nothing is wrong."
MAX_SHOWN = 10


@dg.sensor(
    description="Fails while the watch list is broken, or a model or an output in it can't be "
    "used. Its cursor says why.",
    default_status=dg.DefaultSensorStatus.RUNNING,
    minimum_interval_seconds=INTERVAL_SECONDS,
)
def watch_list_trouble(
    context: dg.SensorEvaluationContext, store: StoreResource
) -> dg.SensorResult:
    found = [str(trouble) for trouble in current_trouble(store.open())]
    if more := found[MAX_SHOWN:]:
        found[MAX_SHOWN:] = [f"`quant-pipeline list --watched` shows {len(more)} more."]
    text = "\n".join(found) or ALL_WELL
    # The cursor is the only text that a sensor's page shows without a hover or a click. A tick that
    # fails can't set it, so one tick sets it and the later ones fail.
    if found and context.cursor == text:
        raise dg.Failure(text)
    return dg.SensorResult(skip_reason=text, cursor=text)
