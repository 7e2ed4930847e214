"""The folder that holds the run history, the default store and the watch list."""

import os
from pathlib import Path


def home() -> Path:
    return Path(os.environ.get("QUANT_PIPELINE_HOME") or "~/.quant-pipeline").expanduser().resolve()


def log_folder() -> Path:
    """Create and return the folder for tracebacks and for the logs of failed rehearsals."""
    (home() / "logs").mkdir(parents=True, exist_ok=True)
    return home() / "logs"
