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
    """The instance under QUANT_PIPELINE_HOME, for runs in this process. Made on first use."""
    folder = instance_folder()
    settings = folder / "dagster.yaml"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = f"{folder} can't be made: {error.strerror}."
        raise Refusal(cause, "Set QUANT_PIPELINE_HOME to a folder of yours.") from None
    # Two first commands would otherwise race to create the same tables.
    with FileLock(folder / "setup.lock"):
        if not settings.exists():
            shutil.copyfile(DEFAULT_SETTINGS, settings)
        try:
            return dg.DagsterInstance.local_temp(str(folder), {"compute_logs": NO_COMPUTE_LOGS})
        except (yaml.YAMLError, dg.DagsterInvalidConfigError) as error:
            cause = f"{settings} is not valid: {' '.join(str(error).split())}"
            raise Refusal(cause, "Mend it, or remove it to get the defaults back.") from None
