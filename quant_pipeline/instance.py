"""The Dagster instance that the command line and the UI share."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import dagster as dg
import sqlalchemy
import yaml
from dagster._core.storage.event_log import SqliteEventLogStorage
from filelock import FileLock

from quant_pipeline.errors import Refusal
from quant_pipeline.fs.home import home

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
            return dg.DagsterInstance.local_temp(str(folder), _overrides(settings))
        except (yaml.YAMLError, dg.DagsterInvalidConfigError) as error:
            cause = f"{settings} is not valid: {' '.join(str(error).split())}"
            raise Refusal(cause, "Mend it, or remove it to get the defaults back.") from None


def _overrides(settings: Path) -> dict[str, Any]:
    overrides: dict[str, Any] = {
        # Capturing a step's output would take the terminal away from the progress bars.
        "compute_logs": {
            "module": "dagster._core.storage.noop_compute_log_manager",
            "class": "NoOpComputeLogManager",
        }
    }
    if not {"storage", "event_log_storage"} & set(yaml.safe_load(settings.read_text()) or {}):
        overrides["event_log_storage"] = {
            "module": __name__,
            "class": QuickEventLog.__name__,
            "config": {"base_dir": str(settings.parent / "history" / "runs")},
        }
    return overrides


class QuickEventLog(SqliteEventLogStorage):
    """Dagster's default event log, in the same files, with one SQLAlchemy engine for each.

    The default makes an engine, and so compiles its SQL again, for every statement. That is most
    of the time that a repeated run takes.
    """

    def __init__(self, **settings: Any) -> None:
        self._engines: dict[str, sqlalchemy.Engine] = {}
        super().__init__(**settings)

    @classmethod
    def from_config_value(cls, inst_data: Any, config_value: Any) -> Self:
        return cls(inst_data=inst_data, **config_value)

    @contextmanager
    def _connect(self, shard: str) -> Iterator[sqlalchemy.Connection]:
        with self._db_lock:
            if shard not in self._engines:
                # The UI follows a run by watching its file, which changes as a connection closes.
                pool = sqlalchemy.QueuePool if shard == "index" else sqlalchemy.NullPool
                engine = sqlalchemy.create_engine(
                    self.conn_string_for_shard(shard), poolclass=pool, connect_args={"timeout": 60}
                )
                self._initdb(engine)
                self._engines[shard] = engine
            with self._engines[shard].begin() as connection:
                yield connection

    def dispose(self) -> None:
        for engine in self._engines.values():
            engine.dispose()
        super().dispose()
