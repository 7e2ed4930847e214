"""Select the files of a repository that make up the model, and refuse unusable sources."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from quant_pipeline.checkpoint.files import (
    REFETCH,
    folder_weights,
    no_model_at_top,
    read_header,
    read_object,
)
from quant_pipeline.checkpoint.parts import PICKLES, ListFolder, is_hidden, needed_files
from quant_pipeline.checkpoint.weight_files import (
    INDEX,
    SINGLE,
    WEIGHTS_KEY,
    TensorsIn,
    WeightFiles,
    find_weights,
    unindexed_weights,
)
from quant_pipeline.errors import Refusal

ADAPTER = "adapter_config.json"
MERGE_IT = (
    "Merge it with peft's `merge_and_unload`, save that in a new folder, and use that folder."
)


@dataclass(frozen=True)
class ModelFiles:
    # Every name that was listed, including files that are not the model's. In a local listing,
    # folders end in a slash.
    names: list[str]
    found: WeightFiles
    # `others` holds the needed files other than the weights. `parts` holds the needed files that
    # are in a subfolder or are named by a setting.
    others: list[str]
    parts: list[str]
    # The Python files among `others` that transformers imports.
    code: list[str]

    @property
    def weights(self) -> list[str]:
        return self.found.files or unindexed_weights(self.names)

    @property
    def all(self) -> list[str]:
        index = [self.found.index] if self.found.index else []
        return sorted([*self.weights, *index, *self.others])

    @property
    def left_behind(self) -> list[str]:
        """The listed files that are not the model's. A wholly unused folder is named just once."""
        kept = {*self.all}
        used = {f"{parent}/" for name in kept for parent in Path(name).parents}
        unused = set()
        for name in {*self.names} - kept:
            folders = (f"{parent}/" for parent in reversed(Path(name).parents[:-1]))
            unused.add(next((folder for folder in folders if folder not in used), name))
        return sorted(name for name in unused - used if not is_hidden(name.rstrip("/")))


def model_files(
    names: Collection[str], path_of: Callable[[str], Path], tensors_in: TensorsIn | None = None
) -> ModelFiles:
    """Select the weights, and the files that loaders read with them, from a full listing.

    `path_of` is called only for the few small files that refer to other files. If it would download
    them, pass a `tensors_in` that reads a safetensors header without downloading the weights.
    """
    folders = defaultdict(set)
    for name in names:
        steps = name.split("/")
        for depth, step in enumerate(steps):
            folders["/".join(steps[:depth])].add(step + "/" * (depth < len(steps) - 1))
    return _select(names, lambda folder: folders.get(folder, ()), path_of, tensors_in)


def local_files(folder: Path) -> ModelFiles:
    """Select a local model's files.

    A subfolder is listed only if something refers to it, because a training run's folder can hold
    many.
    """
    names: set[str] = set()

    @cache
    def list_folder(inner: str) -> set[str]:
        paths = (folder / inner).iterdir() if not inner or (folder / inner).is_dir() else ()
        listed = {path.name + "/" * path.is_dir() for path in paths if path.exists()}
        names.update(posixpath.join(inner, name) for name in listed)
        return listed

    list_folder("")
    found = folder_weights(folder)
    names |= {name for name in (found.index, *found.files) if name and (folder / name).is_file()}
    return _select(names, list_folder, folder.joinpath, None)


def _select(
    names: Collection[str],
    list_folder: ListFolder,
    path_of: Callable[[str], Path],
    tensors_in: TensorsIn | None,
) -> ModelFiles:
    found = find_weights(
        names,
        lambda name: read_object(path_of(name)),
        tensors_in or (lambda name: read_header(path_of(name))),
    )
    weights = {SINGLE, INDEX, found.index, *(found.files or unindexed_weights(names))}
    needed = needed_files(list_folder, path_of)
    others = sorted(name for name in needed.files - weights if not name.endswith(PICKLES))
    parts = sorted(needed.parts - weights)
    return ModelFiles(sorted(names), found, others, parts, sorted(needed.code))


def refuse_unusable_files(model: str, names: Collection[str]) -> None:
    """Refuse a model whose file names alone show that it can't be used."""
    if "config.json" in names:
        if not any(name.endswith(".safetensors") for name in names):
            raise _no_weights(model, names)
        return
    refuse_adapter(model, names)
    if below := [str(Path(name).parent) for name in names if name.endswith("/config.json")]:
        raise no_model_at_top(model, below)
    if not unindexed_weights(names):
        raise _no_weights(model, names)
    raise Refusal(f"{model} has no config.json.", "Give a model that transformers has saved.")


def refuse_adapter(model: str, names: Collection[str]) -> None:
    """Refuse a PEFT adapter, which `from_pretrained` applies only if peft is installed."""
    if ADAPTER in names:
        raise Refusal(
            f"{model} is an adapter, or holds one beside its base model.",
            f"{MERGE_IT} If the weights are merged already, or the base is what you want, "
            f"remove {ADAPTER}.",
        )


def refuse_unmerged_adapter(unloaded: Iterable[str]) -> None:
    if name := next((name for name in unloaded if ".lora_" in name), None):
        raise Refusal(
            f"The weights hold an adapter that transformers would ignore, such as {name}.",
            MERGE_IT,
        )


def refuse_unusable_source(model: str, files: ModelFiles) -> None:
    """Refuse a source that lacks a file that `from_pretrained` loads, or that needs a pickle."""
    refuse_adapter(model, files.names)
    if missing := sorted({*files.weights} - {*files.names}):
        raise Refusal(f"The shard {missing[0]} of {model} is missing.", REFETCH)
    refuse_unusable_files(model, files.names)
    if not files.weights:
        raise _no_weights(model, files.names)
    if not files.found.files:
        raise Refusal(
            f"{model} has neither {SINGLE} nor {INDEX}, so transformers loads no weights from it.",
            f"Restore the index, or name the weights' file as `{WEIGHTS_KEY}` in config.json.",
        )
    converted = {Path(name).parent for name in files.parts if name.endswith(".safetensors")}
    for name in files.parts:
        if name.endswith(PICKLES) and Path(name).parent not in converted:
            raise Refusal(
                f"{model} needs {name}, a pickle, which can run code when read.",
                "If you trust it, convert it to safetensors.",
            )


def _no_weights(model: str, names: Iterable[str]) -> Refusal:
    if any(name.endswith(PICKLES) and "/" not in name for name in names):
        return Refusal(
            f"{model} holds its weights only as pickles, which can run code when read.",
            "If you trust it, convert it to safetensors with transformers' save_pretrained.",
        )
    if any(name.endswith(".gguf") for name in names):
        return Refusal(
            f"{model} holds only GGUF files.", "Use the model that they were converted from."
        )
    return Refusal(
        f"{model} holds no safetensors weights.",
        "Give the folder or repository that has config.json and the weights at its top.",
    )
