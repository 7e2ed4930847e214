"""The one job that the UI, the command line, the sensor and backfills all run."""

from collections.abc import Mapping
from typing import Any

import dagster as dg

GROUP = "quantization"

quantize_job = dg.define_asset_job(
    "quantize",
    selection=dg.AssetSelection.groups(GROUP),
    description="Quantize one model to one format, prove the checkpoint and publish it.",
    # The steps form a chain, so more processes would only import torch more often.
    executor_def=dg.in_process_executor,
)


def run_config(options: Mapping[str, Any], revision: str | None = None) -> dict[str, Any]:
    """Run config that sets these options, and leaves the rest to the watch list and defaults."""
    values = {**options, "revision": revision}
    given = {name: value for name, value in values.items() if value is not None}
    return {"resources": {"options": {"config": given}}}


def console_level(level: str) -> dict[str, Any]:
    """Run config that keeps lesser events off the terminal. The history has them all."""
    return {"loggers": {"console": {"config": {"log_level": level}}}}
