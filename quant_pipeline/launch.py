"""Run the Dagster job in this process, and record it in the same history as the UI's runs."""

import os
import signal
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import dagster as dg

from quant_pipeline.assets.jobs import console_level, quantize_job, run_config
from quant_pipeline.assets.metadata import CHAIN
from quant_pipeline.assets.outcomes import MESSAGE_TAG, RECORDED_TAG, STATUS_TAG, TRIAL, TYPED_TAG
from quant_pipeline.assets.partitions import add_model, partition_key
from quant_pipeline.definitions import defs
from quant_pipeline.devices.faults import machine_fault
from quant_pipeline.fs.home import log_folder
from quant_pipeline.hub.fetch import ModelRef, fetch_config
from quant_pipeline.instance import open_instance
from quant_pipeline.preflight.mistakes import refuse_mistakes
from quant_pipeline.process.progress import announce
from quant_pipeline.release.summary import summarize
from quant_pipeline.resources.dagster_private import failure_details, materializations, slot_holders
from quant_pipeline.resources.engines import EnginesResource
from quant_pipeline.resources.liveness import free_dead_runs
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding
from quant_pipeline.schema.request import Options, parse_options
from quant_pipeline.schema.result import Result, Status
from quant_pipeline.stages.resolve import resolve_request
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.chain import Chain
from quant_pipeline.watch.entries import Watchlist

INTERRUPTIONS = ("KeyboardInterrupt", "DagsterExecutionInterruptedError")


def run_partition(
    model: ModelRef,
    format: str,
    options: Options,
    store: Store,
    watchlist: Watchlist,
    output: Path | str | None = None,
    recorded: Collection[str] = (),
) -> Result:
    """Run the five assets for one model and format. Options left unset come from the watch list.

    `recorded` names the options that come from a `recipe.yaml`.
    """
    if output:
        options = parse_options(options.model_dump(exclude_unset=True) | {"output": str(output)})
    key = partition_key(model.name, format)
    given = _portable(options)
    # Dagster's log is silenced, so that the terminal shows only progress bars and the result.
    config = run_config(given, model.revision) | console_level("CRITICAL")
    config["resources"]["store"] = {"config": {"url": store.url}}
    with open_instance() as instance, _keeping_signal_handlers():
        free_dead_runs(instance)
        if slot_holders(instance):
            # The first step would refuse these mistakes too, but only after waiting for its slot.
            entry = watchlist.entry_for(model.name, format)
            request = resolve_request(model, format, given, entry, fetch_config, recorded)
            refuse_mistakes(request, fetch_config(model), EnginesResource().launchers())
            announce(format, "another run is going", "steps may wait for a slot in the gpu pool")
        add_model(instance, model.name)
        job = defs.get_repository_def().get_job(quantize_job.name)
        tags = {TYPED_TAG: "true"} | (
            {RECORDED_TAG: " ".join(sorted(recorded))} if recorded else {}
        )
        run = job.execute_in_process(
            config, instance, partition_key=key, raise_on_error=False, tags=tags
        )
        steps = materializations(instance, run.run_id)

    result = Result(model.name, format, "failed", revision=model.revision)
    if steps:
        chain = Chain.from_json([*steps.values()][-1][CHAIN])
        result = summarize(store, chain)
    stopped = _why_stopped(run, model.name)
    is_refused = stopped is not None and stopped.rule == rules.REQUEST.id
    status = run.dagster_run.tags.get(STATUS_TAG, "refused" if is_refused else "failed")
    return replace(
        result,
        status="published" if status == TRIAL else cast(Status, status),
        findings=[*result.findings, stopped] if stopped else result.findings,
        seconds={name: step["seconds"] for name, step in steps.items()},
        cpu_seconds={name: step["cpu_seconds"] for name, step in steps.items()},
        reused=[name for name, step in steps.items() if step["reused"]],
        run_id=run.run_id,
    )


@contextmanager
def _keeping_signal_handlers() -> Iterator[None]:
    """Restore the signal handlers after a run.

    Dagster leaves SIGTERM with SIGINT's handler, and in a background job that ignores the signal.
    """
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)


def _portable(options: Options) -> dict[str, Any]:
    """Return the options that were set, with absolute paths so the UI can re-execute the run."""

    def absolute(source: str) -> str:
        is_path = source != "self" and os.path.exists(source)  # noqa: PTH110 (never raises)
        return str(Path(source).resolve()) if is_path else source

    given = options.model_dump(exclude_unset=True)
    if "calibration" in given:
        given["calibration"] = [absolute(source) for source in options.calibration]
    if options.evaluation:
        given["evaluation"] = absolute(options.evaluation)
    if options.like:
        given["like"] = absolute(options.like)
    if options.task_path:
        given["task_path"] = absolute(options.task_path)
    if options.output and "://" not in options.output:
        given["output"] = os.path.abspath(Path(options.output).expanduser())  # noqa: PTH100 (keeps links)
    return given


def _why_stopped(run: dg.ExecuteInProcessResult, model: str) -> Finding | None:
    """Return the refusal or error that ended the run. A failed check already has a finding."""
    if run.dagster_run.is_success:
        return None
    failures = [event for event in run.all_events if event.is_failure]
    if not failures:
        raise KeyboardInterrupt
    event = failures[0]
    error, metadata = failure_details(event)
    if error is None or error.cls_name in INTERRUPTIONS:
        raise KeyboardInterrupt
    if "cause" in metadata:
        return rules.REQUEST.error(model, metadata["cause"], metadata["fix"])
    if MESSAGE_TAG in run.dagster_run.tags:
        return None
    message = (error.cause or error).message.strip()
    if fault := machine_fault(message):  # It was raised outside a stage, such as in a resource.
        return rules.REQUEST.error(model, fault.cause, fault.fix)
    log = log_folder() / f"{run.run_id}.txt"
    log.write_text(error.to_string(), "utf-8", "replace")
    fix = f"Run it again; finished work is kept. If it recurs, report it with {log}."
    return rules.UNEXPECTED_ERROR.error(event.step_key or model, message, fix)
