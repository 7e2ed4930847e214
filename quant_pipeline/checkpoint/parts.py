"""The sub-folders and further files that a model needs, as against exports, logs and old saves."""

import posixpath
import re
from collections.abc import Collection, Iterator
from typing import Any

from quant_pipeline.checkpoint.weight_files import Read

# sentence-transformers' list of the steps after the decoder, which vLLM reads too.
MODULES = "modules.json"
_SETTINGS = ("config.json", MODULES, "processor_config.json", "preprocessor_config.json")
_NAMES_A_PATH = re.compile(r"(?!.*name_or_path).*(path|file|folder|dir)(name)?s?")
# Those that transformers finds by name alone: templates, and a processor's further tokenizers.
_BY_CONVENTION = re.compile(r"(additional_chat_templates|\w+_tokenizer)/")


def named_parts(names: Collection[str], read: Read) -> set[str]:
    """The paths that the model's settings name. Not all of them need exist."""
    paths = (path for file in _SETTINGS if file in names for path in _paths(read(file)))
    return set(map(posixpath.normpath, paths)) - {"."}


def is_part(name: str, named: Collection[str]) -> bool:
    return bool(_BY_CONVENTION.match(name)) or any(f"{name}/".startswith(f"{p}/") for p in named)


def _paths(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for inner, each in value.items():
            yield from _paths(each, inner)
    elif isinstance(value, list):
        for each in value:
            yield from _paths(each, key)
    elif isinstance(value, str) and _NAMES_A_PATH.fullmatch(key):
        yield value
