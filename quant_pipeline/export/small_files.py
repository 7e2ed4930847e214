"""Carry over everything but the weights: tokenizer, chat template, processor, licence, config."""

import json
import shutil
from pathlib import Path
from typing import Any

from quant_pipeline.checkpoint.config import DTYPE_KEYS
from quant_pipeline.checkpoint.source_files import OTHER_CONFIGS, local_files


def copy_small_files(source: Path, out: Path) -> None:
    for name in local_files(source).others:
        if name not in OTHER_CONFIGS:
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, out / name)


def with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The config with the dtype that loaders default to, under the keys that it already uses."""
    changed = _replace_dtype(config, dtype)
    return changed if changed.keys() & DTYPE_KEYS else changed | {"dtype": dtype}


def untied(config: dict[str, Any]) -> dict[str, Any]:
    """Said at every level, since many classes tie by default."""
    text = {"text_config": untied(config["text_config"])} if config.get("text_config") else {}
    return config | text | {"tie_word_embeddings": False}


def _replace_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    parts = {
        key: _replace_dtype(part, dtype) for key, part in config.items() if isinstance(part, dict)
    }
    return config | parts | {key: dtype for key in DTYPE_KEYS if key in config}


def write_json(file: Path, value: dict[str, Any]) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
