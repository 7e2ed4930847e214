"""Rename a twin's tensors to match the names in the source's files.

transformers doesn't always save tensors under the names that it loaded. It can read either form,
but an inference server knows only the published names.
"""

import re
from collections.abc import Callable
from pathlib import Path

from safetensors.torch import load_file, save_file

from quant_pipeline.checkpoint.weight_files import SINGLE
from quant_pipeline.models.inventory import Inventory, take_inventory
from quant_pipeline.models.parameter_views import ParameterView
from quant_pipeline.models.token_mixers import without_numbers

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def name_as_in(model: Inventory, folder: Path) -> None:
    source_names = {_place(view): name for name, view in model.views.items()}
    twin_views = take_inventory(folder).views

    def renamed(name: str) -> str:
        template, numbers = (
            name in twin_views and source_names.get(_place(twin_views[name])),
            _NUMBER.findall(name),
        )
        if not template or without_numbers(template) == without_numbers(name):
            return name
        fits = len(_NUMBER.findall(template)) == len(numbers)
        return _NUMBER.sub(lambda _: numbers.pop(0), template) if fits else name

    if any(renamed(name) != name for name in twin_views):
        rename_tensors(folder, renamed)


def rename_tensors(folder: Path, renamed: Callable[[str], str]) -> None:
    tensors = load_file(folder / SINGLE)
    # Unlink rather than overwrite, because the file is still memory-mapped.
    (folder / SINGLE).unlink()
    save_file({renamed(name): tensors[name] for name in tensors}, folder / SINGLE, {"format": "pt"})


def _place(view: ParameterView) -> tuple[str, bool, int]:
    return without_numbers(view.parameter), view.expert is None, view.part
