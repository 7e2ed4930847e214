"""The Dagster instance that the command line and the UI share."""

import shutil
from pathlib import Path

import dagster as dg
import yaml
from filelock import FileLock

from quant_pipeline.errors import Refusal
from quant_pipeline.fs.home import home
from quant_pipeline.resources.dagster_private import NO_COMPUTE_LOGS

DEFAULT_SETTINGS = Path(__file__).with_name("dagster.yaml")
WORKSPACE = Path(__file__).with_name("workspace.yaml")


def instance_folder() -> Path:
    return home() / "dagster"


def open_instance() -> dg.DagsterInstance:
    """Open the instance in QUANT_PIPELINE_HOME for runs in this process, creating it if needed."""
    folder = instance_folder()
    settings = folder / "dagster.yaml"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = f"{folder} can't be created: {error.strerror}."
        raise Refusal(cause, "Set QUANT_PIPELINE_HOME to a writable folder.") from None
    # Without the lock, two commands in a new home folder would race to create the same tables.
    with FileLock(folder / "setup.lock"):
        if not settings.exists():
            shutil.copyfile(DEFAULT_SETTINGS, settings)
        try:
            return dg.DagsterInstance.local_temp(str(folder), {"compute_logs": NO_COMPUTE_LOGS})
        except (yaml.YAMLError, dg.DagsterInvalidConfigError) as error:
            cause = f"{settings} is not valid: {' '.join(str(error).split())}"
            raise Refusal(cause, "Correct it, or remove it to restore the defaults.") from None
