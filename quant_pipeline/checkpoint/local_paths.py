"""Remove from a model's settings the paths of the machine that trained or saved it."""

import posixpath
import re
from collections.abc import Collection
from typing import Any

from quant_pipeline.checkpoint.parts import NAMES_A_PATH

_LOCAL = re.compile(r"(~\w*|\.\.?)?/[\w.~]|[a-z]:[\\/]|\\\\\w|(?!https?:)\w+://", re.IGNORECASE)
_HUB_ID = re.compile(r"[\w-][\w.-]*(/[\w.-]+)?")
_NEVER_ON_THE_HUB = re.compile(r"(^|_)(file|folder|dir|(data|dataset|output)_path)(name)?s?$")
_ORIGINS = ("_name_or_path", "name_or_path")
# A tokenizer saves the arguments that it was made with, which may include a hub token.
_CREDENTIALS = ("use_auth_token", "hf_token")
# These keys hold tokens and prompts, where a value such as `/think` is not a path.
_TEXT = re.compile(r".*(tokens?|tokens_decoder|templates?|prompts?|strings|pattern)|id2label")


def without_local_paths(settings: Any, name: str, files: Collection[str]) -> Any:
    """Drop each setting that holds a path, unless it points to one of the model's own `files`.

    `name` is the path of the settings file within the model's folder.
    """
    folder = posixpath.dirname(name)
    files = [posixpath.relpath(f"/{file}", f"/{folder}") for file in files]
    # Keep a nested `_name_or_path` only if the model has custom code, which may read it.
    has_code = isinstance(settings, dict) and "auto_map" in settings

    def clean(value: Any, key: str, is_top: bool = False) -> Any:
        if _TEXT.fullmatch(key):
            return value
        if isinstance(value, list):
            return [clean(item, key) for item in value if not _is_local(item, key, files)]
        if not isinstance(value, dict):
            return value
        dropped = _CREDENTIALS + (_ORIGINS if is_top or not has_code else ())
        kept = (child for child in value if not _is_local(value[child], child, files))
        return {child: clean(value[child], child) for child in kept if child not in dropped}

    return clean(settings, "", is_top=True)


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
    # A relative path like `a/b` is kept, as it may be a hub id that the model's code loads from.
    is_path = key.endswith("name_or_path") or NAMES_A_PATH.fullmatch(key)
    return bool(is_path) and "/" in value and not _HUB_ID.fullmatch(value)
