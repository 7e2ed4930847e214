"""The job that materializes the five assets, and helpers for its run config."""

import re
from collections.abc import Mapping
from typing import Any

import dagster as dg

from quant_pipeline.schema.request import Options, flag

GROUP = "quantization"

quantize_job = dg.define_asset_job(
    "quantize",
    selection=dg.AssetSelection.groups(GROUP),
    description="Quantize one model to one format, prove the checkpoint and publish it.",
    # The steps form a chain, so more processes would only import torch more often.
    executor_def=dg.in_process_executor,
)


def run_config(options: Mapping[str, Any], revision: str | None = None) -> dict[str, Any]:
    """Build run config for these options. The others come from the watch list or the defaults."""
    values = {**options, "revision": revision}
    given = {name: value for name, value in values.items() if value is not None}
    return {"resources": {"options": {"config": given}}}


def run_config_hint(message: str) -> str:
    """Return a sentence that gives the run config key of each flag in `message`, if it has any."""
    keys = {flag(name): name for name in Options.model_fields} | {"--no-fold": "fold: false"}
    words = dict.fromkeys(re.findall(r"[\w-]+", message))
    pairs = [f"{word} is `{keys[word]}`" for word in words if word in keys]
    return f"In run config, {' and '.join(pairs)}." if pairs else ""


def console_level(level: str) -> dict[str, Any]:
    """Build run config that prints only events of `level` or above. The history keeps them all."""
    return {"loggers": {"console": {"config": {"log_level": level}}}}
