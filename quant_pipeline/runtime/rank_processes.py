"""Run a function in one process per device, and end all of the processes if one fails."""

import contextlib
import os
import pickle
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar, cast

import psutil
import torch
from transformers.utils import logging as library_logging

from quant_pipeline.devices.attempts import Attempt, attempting, current_attempt
from quant_pipeline.devices.faults import describe
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.models.skeleton import trusting_remote_code
from quant_pipeline.process.fork_server import warm_up
from quant_pipeline.process.progress import note_file
from quant_pipeline.runtime.ranks import joined

T = TypeVar("T")

STANDARD_ERROR = 2
# When a rank dies its peers fail too, and may report first. Wait this long for the real cause.
SECONDS_TO_COLLECT_FAILURES = 1


def run_on_ranks(work: Callable[[str], T], devices: list[str], trust_remote_code: bool) -> T:
    """Call `work(device)` on every rank, and return the first rank's result.

    Both `work` and that result must be picklable. The calling process is not a rank, so it can
    never be stuck in a collective operation with a dead one.
    """
    fork_server, attempt = warm_up(), current_attempt()
    threads = max(1, torch.get_num_threads() // len(devices))
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        arguments = (
            work,
            devices,
            Path(folder, "meeting"),
            threads,
            trust_remote_code,
            attempt,
            note_file.get(),
        )
        waiting = {}
        for index in range(len(devices)):
            connection = running.enter_context(
                fork_server.fork(f"{__name__}:be_a_rank", STANDARD_ERROR)
            )
            waiting[connection] = index
        try:
            for connection, index in waiting.items():
                running.callback(_end, psutil.Process(connection.recv()))
                connection.send_bytes(pickle.dumps((index, *arguments)))
        except (EOFError, OSError, psutil.NoSuchProcess):
            raise _died(devices, index) from None
        return cast(T, _first_result(waiting, devices, attempt))


def be_a_rank(connection: Connection) -> None:
    """Run in a forked process: receive the work, run it as one rank, and send back the outcome."""
    connection.send(os.getpid())
    index, work, devices, meeting, threads, trust, attempt, notes = pickle.loads(
        connection.recv_bytes()
    )
    note_file.set(notes)
    torch.set_num_threads(threads)
    library_logging.set_verbosity_error()
    result: Any = None
    failure: Exception | None = None
    try:
        with joined(index, devices, meeting), trusting_remote_code(trust), attempting(attempt):
            result = work(devices[index])
    except (Refusal, OSError) as error:
        # Some subclasses of `Unavailable` cannot be unpickled, so send the base class.
        failure = Unavailable(error.cause, error.fix) if isinstance(error, Unavailable) else error
    except Exception as error:
        failure = RuntimeError(f"Rank {index}, on {devices[index]}: {describe(error)}")
        failure.add_note(traceback.format_exc())
    connection.send_bytes(pickle.dumps((None if index else result, failure, attempt)))
    connection.poll(None)  # Exiting now would make the other ranks fail, and hide the cause.


def _first_result(waiting: dict[Connection, int], devices: list[str], attempt: Attempt) -> Any:
    results: dict[int, Any] = {}
    failures: list[Exception] = []
    while waiting and (ready := wait(waiting, SECONDS_TO_COLLECT_FAILURES if failures else None)):
        for connection in cast(list[Connection], ready):
            index = waiting.pop(connection)
            try:
                results[index], failure, rank_attempt = pickle.loads(connection.recv_bytes())
            except (EOFError, OSError):
                raise _died(devices, index) from None
            attempt.largest_batch = max(attempt.largest_batch, rank_attempt.largest_batch)
            failures += [failure] if failure else []
    if failures:
        raise failures[0]
    return results[0]


def _died(devices: list[str], index: int) -> Unavailable:
    return Unavailable(
        f"The process of rank {index}, on {devices[index]}, has died.",
        "See whether the system ended it for want of memory, and run again. Finished work is kept.",
    )


def _end(process: psutil.Process) -> None:
    """Kill the process and wait for it, so that the next step finds the GPU's memory free."""
    with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
        process.kill()
        process.wait(timeout=60)
