"""Carry over everything but the weights: tokenizer, chat template, processor, licence, config."""

import json
import shutil
from pathlib import Path
from typing import Any

from quant_pipeline.checkpoint.source_files import INDEX, TEMPLATES, is_weights, model_files

_DTYPE_KEYS = ("dtype", "torch_dtype")


def copy_small_files(source: Path, out: Path) -> None:
    paths = [*source.iterdir(), *source.glob(f"{TEMPLATES}/*")]
    for name in model_files([str(path.relative_to(source)) for path in paths if path.is_file()]):
        if name != INDEX and not is_weights(name):
            (out / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, out / name)


def with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The config with the dtype that loaders default to, under the keys that it already uses."""
    changed = _replace_dtype(config, dtype)
    return changed if changed.keys() & _DTYPE_KEYS else changed | {"dtype": dtype}


def _replace_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    parts = {
        key: _replace_dtype(part, dtype) for key, part in config.items() if isinstance(part, dict)
    }
    return config | parts | {key: dtype for key in _DTYPE_KEYS if key in config}


def write_json(file: Path, value: dict[str, Any]) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
