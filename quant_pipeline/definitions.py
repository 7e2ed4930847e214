"""The Dagster definitions. workspace.yaml points here."""

import dagster as dg

from quant_pipeline.assets.automation import SCHEDULES, SENSORS
from quant_pipeline.assets.delivery_job import deliver_job
from quant_pipeline.assets.graph import (
    calibrated_model,
    calibration_dataset,
    engine_load_test,
    exported_checkpoint,
    mixed_precision_search,
)
from quant_pipeline.assets.jobs import quantize_job
from quant_pipeline.assets.partitions import demo_model
from quant_pipeline.resources.engines import EnginesResource
from quant_pipeline.resources.gpu import GpuResource
from quant_pipeline.resources.hub import HubResource
from quant_pipeline.resources.options import options_at_launch
from quant_pipeline.resources.store import StoreResource


def build_definitions(executor: dg.ExecutorDefinition | None = None) -> dg.Definitions:
    """Build the definitions, which can be merged into another project's.

    Leave `executor` unset when merging, because it would apply to that project's jobs too.
    """
    return dg.Definitions(
        assets=[
            calibration_dataset,
            calibrated_model,
            mixed_precision_search,
            exported_checkpoint,
            engine_load_test,
        ],
        jobs=[quantize_job, deliver_job],
        sensors=[demo_model, *SENSORS],
        schedules=SCHEDULES,
        resources={
            "options": options_at_launch,
            "store": StoreResource(),
            "hub": HubResource(),
            "gpu": GpuResource(),
            "engines": EnginesResource(),
        },
        executor=executor,
    )


# The executor is for assets that are launched from the graph, outside our job.
defs = build_definitions(dg.in_process_executor)
