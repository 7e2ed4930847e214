"""Digests of all that decides a task's scores: its resolved definition, and the code it runs."""

import ast
import glob
import importlib.metadata
import json
import re
import site
import sys
import sysconfig
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import lm_eval.tasks

from quant_pipeline.fs.digests import file_digest, value_digest
from quant_pipeline.process.libraries import versions

INSTALLED = [
    Path(folder).resolve()
    for folder in (
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *site.getsitepackages(),
    )
]
BUILT_IN_TASKS = Path(lm_eval.tasks.__file__).parent.resolve()
FILE_NAME = re.compile(r"[^\n\0]*\.[A-Za-z]\w{0,7}")
LONGEST_NAME = 255


def digest_of(value: Any) -> str:
    return value_digest(json.dumps(value, default=_as_json))


def definition_of(task: Any) -> dict[str, Any]:
    """Its config, after includes and a group's overrides, without the paths that led to it."""
    config = vars(task.config)
    metadata = {k: v for k, v in (config["metadata"] or {}).items() if k != "config_source"}
    return config | {"metadata": metadata, "dataset_kwargs": None}


def code_digest(tasks: list[Any], modules: Iterable[ModuleType], started: float) -> str:
    """Of the tasks' own Python, the files that it names, and the libraries that it imports.

    `modules` were loaded while the tasks were built. Their imports are followed in the source,
    because one inside a function may not have run yet.
    """
    libraries = {name for task in tasks for name in _function_packages(vars(task.config))}
    loaded = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    waiting = [Path(file).resolve() for file in loaded if file and Path(file).is_absolute()]
    code: set[Path] = set()
    named: set[Path] = set()
    while waiting:
        if (file := waiting.pop()) in code or not _is_own(file):
            continue
        code.add(file)
        for node in ast.walk(ast.parse(file.read_bytes() if file.suffix == ".py" else "")):
            if isinstance(node, ast.Import | ast.ImportFrom):
                waiting += _imported_files(node, file)
                libraries |= {name.partition(".")[0] for name in _imported_names(node)}
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                named.update(_named_files(node.value, file.parent))
    # A file that was written since the tasks `started` to load is their log, and not their input.
    named = {file for file in named if not started < file.stat().st_mtime <= time.time()}
    libraries -= {*sys.stdlib_module_names, "lm_eval"}
    installed = versions(owner for name in libraries for owner in _owners().get(name, ()))
    return value_digest([sorted((one.name, file_digest(one)) for one in code | named), installed])


@cache
def _owners() -> Mapping[str, list[str]]:
    """The distributions that provide each package."""
    return importlib.metadata.packages_distributions()


def _is_own(file: Path) -> bool:
    """Whether it is a task's code, as against a library's, for which the version stands."""
    is_built_in = BUILT_IN_TASKS in file.parent.parents
    return (is_built_in or not any(map(file.is_relative_to, INSTALLED))) and file.is_file()


def _imported_names(node: ast.Import | ast.ImportFrom) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [".".join(filter(None, [node.module, alias.name])) for alias in node.names]


def _imported_files(node: ast.Import | ast.ImportFrom, file: Path) -> Iterator[Path]:
    """Every file that the statement could load, whether or not it exists."""
    level = getattr(node, "level", 0)
    folders = file.parents[level - 1 : level] if level else [file.parent, *map(Path, sys.path)]
    for parts in (name.split(".") for name in _imported_names(node)):
        for place in (one.joinpath(*parts[: n + 1]) for one in folders for n in range(len(parts))):
            yield from (place.with_suffix(".py").resolve(), (place / "__init__.py").resolve())


def _named_files(text: str, folder: Path) -> list[Path]:
    """The files that a string in the code may open: by its path, or by the end of their names."""
    if len(text.encode(errors="replace")) > LONGEST_NAME or not FILE_NAME.fullmatch(text):
        return []
    ending = glob.escape(text.rpartition("/")[2].rpartition("*")[2])
    places = [Path(text).expanduser() if text.startswith("~/") else Path(text), folder / text]
    return [one.resolve() for one in (*places, *folder.rglob(f"*{ending}")) if one.is_file()]


def _function_packages(value: Any) -> Iterator[str]:
    """A `!function` may name a function of an installed library."""
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _function_packages(inner)
    elif callable(value):
        yield str(getattr(value, "__module__", "")).partition(".")[0]


def _as_json(value: Any) -> Any:
    """The same in every process and folder. `code_digest` covers what a function does."""
    if callable(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    if is_dataclass(value):
        return vars(value)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))
