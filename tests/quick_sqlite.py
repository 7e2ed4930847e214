"""Makes Dagster's SQLite storage quick in the test process. It still writes the same rows.

For each event, Dagster creates an engine, compiles its SQL again and syncs the files to disk,
which takes a third of a tiny model's run.
"""

from functools import cache

import sqlalchemy


@cache
def _engine(url, poolclass, timeout):
    """The pool is a NullPool, so a shared engine keeps its compiled SQL but no open connection."""
    engine = sqlalchemy.create_engine(url, poolclass=poolclass, connect_args={"timeout": timeout})
    sqlalchemy.event.listen(
        engine, "connect", lambda connection, _: connection.execute("PRAGMA synchronous = OFF")
    )
    return engine


def _create_engine(url, poolclass, connect_args=None):
    return _engine(url, poolclass, (connect_args or {}).get("timeout", 5.0))


def reuse_engines(patch):
    for module in ("event_log.sqlite.sqlite_event_log", "runs.sqlite.sqlite_run_storage"):
        patch.setattr(f"dagster._core.storage.{module}.create_engine", _create_engine)
