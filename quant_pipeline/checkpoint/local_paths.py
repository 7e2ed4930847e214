"""A model's settings without the paths of the machine that trained or saved it."""

import posixpath
import re
from collections.abc import Collection
from typing import Any

from quant_pipeline.checkpoint.parts import NAMES_A_PATH

_LOCAL = re.compile(r"(~\w*|\.\.?)?/[\w.~]|[a-z]:[\\/]|\\\\\w|(?!https?:)\w+://", re.IGNORECASE)
_HUB_ID = re.compile(r"[\w-][\w.-]*(/[\w.-]+)?")
_NEVER_ON_THE_HUB = re.compile(r"(^|_)(file|folder|dir|(data|dataset|output)_path)(name)?s?$")
# These hold the model's own text, in which `/think` is no path.
_TEXT = re.compile(
    r".*(tokens?|tokens_decoder|templates?|prompts?|strings|pattern|prefix|suffix)|id2label"
)


def without_local_paths(settings: Any, name: str, files: Collection[str]) -> Any:
    """Drops each setting that holds a path, unless it leads to one of the model's own `files`.

    `name` is the path of the settings among those files.
    """
    folder = posixpath.dirname(name)
    files = [posixpath.relpath(f"/{file}", f"/{folder}") for file in files]
    if isinstance(settings, dict):
        # Loaders overwrite this with the place that they load from.
        settings = {key: settings[key] for key in settings if key.lstrip("_") != "name_or_path"}
    return _cleaned(settings, "", files)


def _cleaned(value: Any, key: str, files: Collection[str]) -> Any:
    if _TEXT.fullmatch(key):
        return value
    if isinstance(value, dict):
        kept = (name for name in value if not _is_local(value[name], name, files))
        return {name: _cleaned(value[name], name, files) for name in kept}
    if isinstance(value, list):
        return [_cleaned(one, key, files) for one in value if not _is_local(one, key, files)]
    return value


def _is_local(value: Any, key: str, files: Collection[str]) -> bool:
    # sentence-transformers needs the `path` of a module even if its folder is empty.
    is_module = key == "path" and isinstance(value, str) and not value.startswith(("/", "~", ".."))
    if not isinstance(value, str) or not value or is_module or _TEXT.fullmatch(key):
        return False
    path = posixpath.normpath(value)
    if any(f"{name}/".startswith(f"{path}/") for name in files):
        return False
    if _LOCAL.match(value):
        return True
    if value.startswith(("http://", "https://")):
        return False
    if _NEVER_ON_THE_HUB.search(key):
        return True
    # A path of two steps can't be told from a hub id, from which a model's code may load a part.
    is_path = key.endswith("name_or_path") or NAMES_A_PATH.fullmatch(key)
    return bool(is_path) and "/" in value and not _HUB_ID.fullmatch(value)
