"""The options of `run` that a comparison reads. This imports no torch, so `--help` is quick."""

from collections.abc import Mapping
from typing import Any

from quant_pipeline.errors import Refusal
from quant_pipeline.schema.request import FOR_TASKS, flag_for

FOR_KL = ("evaluation", "samples", "column", "length", "device", "trust_remote_code")
# KL is computed from the files, so an engine's options concern only the tasks.
WITH_TASKS = (
    *("task", *(name for name in FOR_TASKS if name != "min_recovery")),
    *("engine", "tp", "original_tp", "ep", "context", "engine_arg", "concurrency"),
)


def refuse_ineffective(given: Mapping[str, Any], has_task: bool) -> None:
    for name in (name for name in given if name not in FOR_KL):
        typed = flag_for(name, given[name])
        if name not in WITH_TASKS:
            raise Refusal(f"{typed} has no effect on a comparison.", "Leave it out.")
        if not has_task:
            raise Refusal(f"{typed} is set, but no task is.", "Name one with --task.")
