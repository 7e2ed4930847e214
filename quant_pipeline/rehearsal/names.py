"""Name a twin's tensors as the source's files do.

transformers doesn't always save the names that it was given. It reads its own back, but a server
knows only the published ones.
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
    theirs = {_place(view): name for name, view in model.views.items()}
    ours = take_inventory(folder).views

    def renamed(name: str) -> str:
        like, numbers = name in ours and theirs.get(_place(ours[name])), _NUMBER.findall(name)
        if not like or without_numbers(like) == without_numbers(name):
            return name
        fits = len(_NUMBER.findall(like)) == len(numbers)
        return _NUMBER.sub(lambda _: numbers.pop(0), like) if fits else name

    if any(renamed(name) != name for name in ours):
        rename_tensors(folder, renamed)


def rename_tensors(folder: Path, renamed: Callable[[str], str]) -> None:
    tensors = load_file(folder / SINGLE)
    (folder / SINGLE).unlink()  # It is still mapped.
    save_file({renamed(name): tensors[name] for name in tensors}, folder / SINGLE, {"format": "pt"})


def _place(view: ParameterView) -> tuple[str, bool, int]:
    return without_numbers(view.parameter), view.expert is None, view.part
