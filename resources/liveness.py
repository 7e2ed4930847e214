"""Finds runs whose process has died, and frees their slots in the pool.

Dagster leaves a killed run STARTED and its slot taken, unless the run launcher sees it die. No
launcher notices when a command-line run or a Celery worker's machine dies. So each run writes a
heartbeat with its machine, its process and the current time.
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
# A run on another machine counts as dead after this long without a heartbeat.
SILENCE_SECONDS = 600
RUNNING = [dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING]


@contextmanager
def heartbeat(instance: dg.DagsterInstance, run_id: str) -> Iterator[None]:
    """Write this run's heartbeat regularly, and free the slots of dead runs that may block it."""
    dagster_private.sleep_between_claims()
    process = psutil.Process()
    owner = {"machine": _machine(), "pid": process.pid, "born": _start_since_boot(process)}

    def beat() -> None:
        dagster_private.write_value(instance, _key(run_id), owner | {"alive": time.time()})
        free_dead_runs(instance)

    beat()
    try:
        with repeating(beat, BEAT_SECONDS, "The run's heartbeat"):
            yield
    finally:
        # With a multiprocess executor the run outlives this process, so the heartbeat is cleared.
        dagster_private.write_value(instance, _key(run_id), None)


def free_dead_runs(instance: dg.DagsterInstance) -> list[str]:
    """Fail the runs that have died, and free every ended run's slots. Returns those runs' ids."""
    for record in instance.get_run_records(dg.RunsFilter(statuses=RUNNING)):
        if _is_dead(dagster_private.read_value(instance, _key(record.dagster_run.run_id))):
            dagster_private.fail_run(instance, record.dagster_run, "The run's process has died.")
    holders = map(instance.get_run_by_id, dagster_private.slot_holders(instance))
    ended = [run.run_id for run in holders if run and run.is_finished]
    for run_id in ended:
        dagster_private.free_slots(instance, run_id)
    dagster_private.assign_idle_slots(instance)
    return ended


def oldest_live_start(instance: dg.DagsterInstance) -> float:
    """Return the start time of the oldest live run, or the current time if there is none."""
    free_dead_runs(instance)
    records = instance.get_run_records(dg.RunsFilter(statuses=RUNNING))
    return min([time.time(), *(record.start_time for record in records if record.start_time)])


def _is_dead(last_beat: dict[str, Any] | None) -> bool:
    if last_beat is None:
        return False
    if last_beat["machine"] != _machine():
        return time.time() - last_beat["alive"] > SILENCE_SECONDS
    try:
        process = psutil.Process(last_beat["pid"])
        pid_was_reused = abs(_start_since_boot(process) - last_beat["born"]) > 2
        return pid_was_reused or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _start_since_boot(process: psutil.Process) -> float:
    """Return the process's start in seconds since boot, which setting the clock doesn't change."""
    return process.create_time() - psutil.boot_time()


def _machine() -> str:
    """Identify the host and its PID namespace, since containers may share a host name."""
    namespace = Path("/proc/self/ns/pid")
    return socket.gethostname() + (str(namespace.readlink()) if namespace.exists() else "")


def _key(run_id: str) -> str:
    return f"quant-pipeline/alive/{run_id}"
