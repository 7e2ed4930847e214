"""Finds the files, engines and programs that a watch list needs and this machine lacks."""

import os
import shutil
from collections.abc import Iterator
from importlib.util import find_spec

from quant_pipeline.data.files import kind_of
from quant_pipeline.engines.engine import SERVERS, parse_engine
from quant_pipeline.errors import Refusal
from quant_pipeline.schema.request import Options
from quant_pipeline.serving.launcher import (
    Launcher,
    find_installation,
    launcher_variable,
    parse_launcher,
)
from quant_pipeline.serving.selection import runners_for
from quant_pipeline.watch.entries import Entry


def missing_here(entry: Entry) -> Iterator[str]:
    """Yield a message for each thing that the entry needs and this machine lacks.

    These are not errors in the watch list, because its runs may execute on other machines.
    """
    for source in [*entry.options.get("calibration", ()), entry.options.get("evaluation") or ""]:
        is_path = source.startswith("/") or (kind_of(source) and "://" not in source)
        if is_path and not os.path.lexists(source):
            yield f"There is no file {source}."
    options = Options(**entry.options)
    if options.task_path and not os.path.isdir(options.task_path):  # noqa: PTH112 (never raises)
        yield f"There is no folder {options.task_path}."
    if options.task and not find_spec("lm_eval"):
        yield "Its tasks need lm-eval: pip install 'quant-pipeline[tasks]'."
    configured = {name: Launcher() for name in SERVERS if os.environ.get(launcher_variable(name))}
    for engine in map(parse_engine, options.engine):
        if entry.rules.accept_contract:
            break
        variable = launcher_variable(engine.name)
        if not any(runners_for(engine, options, configured)):
            yield f"{engine.name} needs {variable}, or else `accept_contract: true`."
        elif engine.name in configured and _lacks_gpu(engine.name):
            yield f"{variable} runs without a GPU, which needs `accept_contract: true`."
    for program in entry.rules.command[:1]:
        path = entry.folder / program if entry.folder and "/" in program else program
        if not shutil.which(path):
            yield f"The command's program, {program}, is not found or not executable."


def _lacks_gpu(engine: str) -> bool:
    """Return whether the engine's configured environment is a CPU emulation, or can only load.

    A command prefix isn't probed, because that may pull an image. A broken launcher counts as
    having a GPU, and the run reports it.
    """
    try:
        launcher = parse_launcher(engine, os.environ[launcher_variable(engine)])
        return bool(launcher.environment) and not find_installation(engine, launcher).is_real
    except Refusal:
        return False
