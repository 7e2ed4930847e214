"""Hash everything that decides a task's scores: its resolved definition and the code it runs."""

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
MAX_NAME_BYTES = 255


def digest_of(value: Any) -> str:
    return value_digest(json.dumps(value, default=_as_json))


def definition_of(task: Any) -> dict[str, Any]:
    """Return a task's config after includes and group overrides, without any file paths."""
    config = vars(task.config)
    metadata = {k: v for k, v in (config["metadata"] or {}).items() if k != "config_source"}
    return config | {"metadata": metadata, "dataset_kwargs": None}


def code_digest(tasks: list[Any], modules: Iterable[ModuleType], started: float) -> str:
    """Hash the tasks' own Python, the files that it names, and the versions of its imports.

    `modules` are those that were loaded while the tasks were built. Their imports are followed in
    the source, because an import inside a function may not have run yet.
    """
    libraries = {name for task in tasks for name in _function_packages(vars(task.config))}
    loaded = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    pending = [Path(file).resolve() for file in loaded if file and Path(file).is_absolute()]
    code: set[Path] = set()
    named: set[Path] = set()
    while pending:
        if (file := pending.pop()) in code or not _is_task_code(file):
            continue
        code.add(file)
        for node in ast.walk(ast.parse(file.read_bytes() if file.suffix == ".py" else "")):
            if isinstance(node, ast.Import | ast.ImportFrom):
                pending += _imported_files(node, file)
                libraries |= {name.partition(".")[0] for name in _imported_names(node)}
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                named.update(_named_files(node.value, file.parent))
    # A file that was written since the tasks started to load is their log, not their input.
    named = {file for file in named if not started < file.stat().st_mtime <= time.time()}
    libraries -= {*sys.stdlib_module_names, "lm_eval"}
    installed = versions(
        distribution for name in libraries for distribution in _distributions().get(name, ())
    )
    return value_digest(
        [sorted((path.name, file_digest(path)) for path in code | named), installed]
    )


@cache
def _distributions() -> Mapping[str, list[str]]:
    """Map each importable package to the distributions that provide it."""
    return importlib.metadata.packages_distributions()


def _is_task_code(file: Path) -> bool:
    """Return whether a file is a task's own code.

    A library is identified by its version instead.
    """
    is_built_in = BUILT_IN_TASKS in file.parent.parents
    return (is_built_in or not any(map(file.is_relative_to, INSTALLED))) and file.is_file()


def _imported_names(node: ast.Import | ast.ImportFrom) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [".".join(filter(None, [node.module, alias.name])) for alias in node.names]


def _imported_files(node: ast.Import | ast.ImportFrom, file: Path) -> Iterator[Path]:
    """Yield every file that an import statement could load, whether or not it exists."""
    level = getattr(node, "level", 0)
    folders = file.parents[level - 1 : level] if level else [file.parent, *map(Path, sys.path)]
    for parts in (name.split(".") for name in _imported_names(node)):
        for place in (
            folder.joinpath(*parts[: n + 1]) for folder in folders for n in range(len(parts))
        ):
            yield from (place.with_suffix(".py").resolve(), (place / "__init__.py").resolve())


def _named_files(text: str, folder: Path) -> list[Path]:
    """Return the files that a string literal may refer to, by their path or their name's ending."""
    if len(text.encode(errors="replace")) > MAX_NAME_BYTES or not FILE_NAME.fullmatch(text):
        return []
    ending = glob.escape(text.rpartition("/")[2].rpartition("*")[2])
    places = [Path(text).expanduser() if text.startswith("~/") else Path(text), folder / text]
    return [path.resolve() for path in (*places, *folder.rglob(f"*{ending}")) if path.is_file()]


def _function_packages(value: Any) -> Iterator[str]:
    """Yield the packages of a config's functions, as `!function` may name an installed library."""
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _function_packages(inner)
    elif callable(value):
        yield str(getattr(value, "__module__", "")).partition(".")[0]


def _as_json(value: Any) -> Any:
    """Serialize a value identically in every process and folder.

    A function is reduced to its name, because `code_digest` covers its body.
    """
    if callable(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    if is_dataclass(value):
        return vars(value)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))
