"""Finds runs whose process has died, and frees their slots in the pool.

Dagster leaves a killed run STARTED and its slot taken, unless the launcher sees it die. Nothing
sees a command-line run die, or a Celery worker's machine. So each run keeps a note of where it is
and when it was last alive.
"""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dagster as dg
import psutil

from quant_pipeline.process.periodic import repeating
from quant_pipeline.resources import dagster_private

BEAT_SECONDS = 5
# Of another machine's run, silence is all that can be seen.
SILENCE_SECONDS = 600
RUNNING = [dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING]


@contextmanager
def showing_life(instance: dg.DagsterInstance, run_id: str) -> Iterator[None]:
    """Keep this run's note fresh, and clear away dead runs that it may be waiting for."""
    dagster_private.sleep_between_claims()
    process = psutil.Process()
    note = {"machine": _machine(), "pid": process.pid, "born": _birth(process)}

    def beat() -> None:
        dagster_private.write_note(instance, _key(run_id), note | {"alive": time.time()})
        free_dead_runs(instance)

    beat()
    try:
        with repeating(beat, BEAT_SECONDS, "The run's heartbeat"):
            yield
    finally:
        # Under another executor each step has a process, and the run lives on without this one.
        dagster_private.write_note(instance, _key(run_id), None)


def free_dead_runs(instance: dg.DagsterInstance) -> list[str]:
    """Fail the runs that have died, and free every ended run's slots. Returns those runs' ids."""
    for record in instance.get_run_records(dg.RunsFilter(statuses=RUNNING)):
        if _is_dead(dagster_private.read_note(instance, _key(record.dagster_run.run_id))):
            dagster_private.fail_run(instance, record.dagster_run, "The run's process has died.")
    holders = map(instance.get_run_by_id, dagster_private.slot_holders(instance))
    ended = [run.run_id for run in holders if run and run.is_finished]
    for run_id in ended:
        dagster_private.free_slots(instance, run_id)
    return ended


def oldest_live_start(instance: dg.DagsterInstance) -> float:
    """When the oldest run that is still going began, or now if none is."""
    free_dead_runs(instance)
    records = instance.get_run_records(dg.RunsFilter(statuses=RUNNING))
    return min([time.time(), *(record.start_time for record in records if record.start_time)])


def _is_dead(note: dict[str, Any] | None) -> bool:
    if note is None:
        return False
    if note["machine"] != _machine():
        return time.time() - note["alive"] > SILENCE_SECONDS
    try:
        process = psutil.Process(note["pid"])
        reused = abs(_birth(process) - note["born"]) > 2
        return reused or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _birth(process: psutil.Process) -> float:
    """Counted from the boot, so that setting the clock doesn't change it."""
    return process.create_time() - psutil.boot_time()


def _machine() -> str:
    """Within which a process id means one thing. Containers may share a host name."""
    namespace = Path("/proc/self/ns/pid")
    return socket.gethostname() + (str(namespace.readlink()) if namespace.exists() else "")


def _key(run_id: str) -> str:
    return f"quant-pipeline/alive/{run_id}"
