"""The Dagster instance that the command line and the UI share."""

import shutil
from pathlib import Path

import dagster as dg
from filelock import FileLock

from quant_pipeline.home import home

DEFAULT_SETTINGS = Path(__file__).with_name("dagster.yaml")
WORKSPACE = Path(__file__).with_name("workspace.yaml")

# Capturing a step's output would take the terminal away from the progress bars.
NO_CAPTURE = {
    "compute_logs": {
        "module": "dagster._core.storage.noop_compute_log_manager",
        "class": "NoOpComputeLogManager",
    }
}


def instance_folder() -> Path:
    return home() / "dagster"


def open_instance() -> dg.DagsterInstance:
    """The instance under QUANT_PIPELINE_HOME, for runs in this process. Made on first use."""
    folder = instance_folder()
    folder.mkdir(parents=True, exist_ok=True)
    # Two first commands would otherwise race to create the same tables.
    with FileLock(folder / "setup.lock"):
        if not (folder / "dagster.yaml").exists():
            shutil.copyfile(DEFAULT_SETTINGS, folder / "dagster.yaml")
        return dg.DagsterInstance.local_temp(str(folder), overrides=NO_CAPTURE)
