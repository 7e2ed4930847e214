"""Makes Dagster's SQLite storage quick in the test process. It still writes the same rows.

For each event, Dagster creates an engine, opens the database, compiles its SQL again and syncs the
files to disk. For each run, it loads all of its migrations. That takes over a third of a tiny
model's run.
"""

import os

import sqlalchemy
from alembic.script import ScriptDirectory

STORAGES = ("event_log.sqlite.sqlite_event_log", "runs.sqlite.sqlite_run_storage")
_engines = {}


class LastingPool(sqlalchemy.QueuePool):
    """Keeps its connections open when Dagster disposes of the engine after a query."""

    def dispose(self):
        pass

    def recreate(self):
        return self


def close_connections():
    for engine in [*_engines.values()]:
        sqlalchemy.QueuePool.dispose(engine.pool)


def _create_engine(url, poolclass, connect_args=None):
    if url not in _engines:
        engine = sqlalchemy.create_engine(
            url, poolclass=LastingPool, max_overflow=-1, connect_args=connect_args or {}
        )
        sqlalchemy.event.listen(
            engine, "connect", lambda connection, _: connection.execute("PRAGMA synchronous = OFF")
        )
        _engines[url] = engine
    return _engines[url]


def reuse_engines(patch):
    from dagster import DagsterInstance

    dispose, load, migrations = DagsterInstance.dispose, ScriptDirectory.from_config, {}

    def dispose_and_close(instance):
        dispose(instance)
        close_connections()

    def load_once(config):
        return migrations.setdefault(config.get_main_option("script_location"), load(config))

    for module in STORAGES:
        patch.setattr(f"dagster._core.storage.{module}.create_engine", _create_engine)
    patch.setattr(DagsterInstance, "dispose", dispose_and_close)
    patch.setattr(ScriptDirectory, "from_config", load_once)
    # SQLite's connections must not cross a fork.
    os.register_at_fork(before=close_connections)
