"""What a valid watch list needs of this machine, and doesn't find."""

import os
import shutil
from collections.abc import Iterator

from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.loadtest.launch import launcher_variable
from quant_pipeline.watch.entries import Entry

TEXT_ENDINGS = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".txt", ".gz")


def missing_here(entry: Entry) -> Iterator[str]:
    """Not mistakes in the file, as the runs may be meant for other machines."""
    for source in [*entry.options.get("calibration", ()), entry.options.get("evaluation") or ""]:
        is_path = source.startswith("/") or (source.endswith(TEXT_ENDINGS) and "://" not in source)
        if is_path and not os.path.lexists(source):
            yield f"There is no file {source}."
    for engine in map(parse_engine, entry.options.get("engine", ())):
        variable = launcher_variable(engine.name)
        runs = engine.name == "transformers" or os.environ.get(variable)
        if not runs and not entry.rules.accept_contract:
            yield f"{engine.name} needs {variable}, or else `accept_contract: true`."
    for program in entry.rules.command[:1]:
        path = entry.folder / program if entry.folder and "/" in program else program
        if not shutil.which(path):
            yield f"The command's program, {program}, is not found or not executable."
