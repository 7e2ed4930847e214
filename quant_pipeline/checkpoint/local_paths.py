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
# Tokenizers and trainers save the arguments that they were given, which may include credentials.
_CREDENTIAL = re.compile(r"(\w+_)?((auth|hf|hub|access|api)_token|api_key|secret(_key)?|password)")
# These keys hold the vocabulary, where any string may be a token.
_VOCABULARY = re.compile(r".*(tokens?|tokens_decoder|strings)|id2label|label2id")
# These keys hold prose, where a value such as `/think` is not a path.
_PROSE = re.compile(r".*(templates?|prompts?|pattern)")
# These two are paths under any key: a rooted path of two parts or more, and a data file's name.
_ROOTED = r"(~\w*|\.\.?)?/[\w.-]+/\S+"
_DATA_FILE = r"(?!https?:)\S+\.(jsonl|parquet|arrow|[ct]sv)(\.\w+)?|(?!https?:)\S+/\S+\.(json|txt)"
_CERTAIN_PATH = re.compile(rf"{_ROOTED}|{_DATA_FILE}")


def without_local_paths(settings: Any, name: str, files: Collection[str]) -> Any:
    """Drop each setting that holds a path, unless it points to one of the model's own `files`.

    `name` is the path of the settings file within the model's folder.
    """
    folder = posixpath.dirname(name)
    files = [posixpath.relpath(f"/{file}", f"/{folder}") for file in files]
    # Keep a nested `_name_or_path` only if the model has custom code, which may read it.
    has_code = isinstance(settings, dict) and "auto_map" in settings

    def clean(value: Any, key: str, is_top: bool = False) -> Any:
        if _VOCABULARY.fullmatch(key):
            return value
        if isinstance(value, list):
            return [clean(item, key) for item in value if not _is_local(item, key, files)]
        if not isinstance(value, dict):
            return value
        origins = _ORIGINS if is_top or not has_code else ()
        kept = {}
        for child, item in value.items():
            # Named prompts and templates are prose too, whatever their names.
            kind = key if _PROSE.fullmatch(key) else child
            is_private = child in origins or _CREDENTIAL.fullmatch(child)
            if not (is_private or _is_local(child, "", files) or _is_local(item, kind, files)):
                kept[child] = clean(item, kind)
        return kept

    return clean(settings, "", is_top=True)


def _is_local(value: Any, key: str, files: Collection[str]) -> bool:
    # sentence-transformers needs the `path` of a module even if its folder is empty.
    is_module = key == "path" and isinstance(value, str) and not value.startswith(("/", "~", ".."))
    if not isinstance(value, str) or not value or is_module or _VOCABULARY.fullmatch(key):
        return False
    path = posixpath.normpath(value)
    if any(f"{name}/".startswith(f"{path}/") for name in files):
        return False
    if _PROSE.fullmatch(key):
        return bool(_CERTAIN_PATH.fullmatch(value))
    # A saved command line has paths among its words.
    if _LOCAL.match(value) or any(
        map(_CERTAIN_PATH.fullmatch, re.split(r"""[\s,"']|(?<=\w)=""", value))
    ):
        return True
    if value.startswith(("http://", "https://")):
        return False
    if _NEVER_ON_THE_HUB.search(key):
        return True
    # A relative path like `a/b` is kept, as it may be a hub id that the model's code loads from.
    is_path = key.endswith("name_or_path") or NAMES_A_PATH.fullmatch(key)
    return bool(is_path) and "/" in value and not _HUB_ID.fullmatch(value)
