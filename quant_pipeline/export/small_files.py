"""Copy everything except the weights: tokenizer, chat template, processor, licence and config."""

import json
import shutil
from pathlib import Path
from typing import Any

from quant_pipeline.checkpoint.config import DTYPE_KEYS
from quant_pipeline.checkpoint.file_names import OTHER_CONFIGS, is_settings
from quant_pipeline.checkpoint.files import read_json
from quant_pipeline.checkpoint.local_paths import without_local_paths
from quant_pipeline.checkpoint.source_files import local_files


def copy_small_files(source: Path, out: Path) -> None:
    for name in local_files(source).others:
        if name not in OTHER_CONFIGS:
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, out / name)


def remove_local_paths(out: Path) -> None:
    """Remove local paths from settings files. Files without any stay byte-identical."""
    files = local_files(out).all
    for name in filter(is_settings, files):
        settings = read_json(out / name)
        if (cleaned := without_local_paths(settings, name, files)) != settings:
            write_json(out / name, cleaned)


def with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Return the config with its default dtype set, under the keys that it already uses."""
    changed = _replace_dtype(config, dtype)
    return changed if changed.keys() & DTYPE_KEYS else changed | {"dtype": dtype}


def untied(config: dict[str, Any]) -> dict[str, Any]:
    """Turn off weight tying at every level of the config, since many classes tie by default."""
    text = {"text_config": untied(config["text_config"])} if config.get("text_config") else {}
    return config | text | {"tie_word_embeddings": False}


def _replace_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    parts = {
        key: _replace_dtype(part, dtype) for key, part in config.items() if isinstance(part, dict)
    }
    return config | parts | {key: dtype for key in DTYPE_KEYS if key in config}


def write_json(file: Path, value: Any) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
