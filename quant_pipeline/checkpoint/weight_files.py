"""Find the files that hold the weights which `from_pretrained` would load.

transformers 5.23 (`_get_resolved_checkpoint_files`) uses the first of these that exists: the file
or index that config.json names, model.safetensors, the default index, and pickles. We add any file
that holds an optional part which the config declares but the index omits.
"""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from quant_pipeline.checkpoint.optional_parts import OptionalParts
from quant_pipeline.errors import Refusal

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
WEIGHTS_KEY = "transformers_weights"
# SGLang and vLLM look for some models' MTP layers under this name.
MTP_FILE = "mtp.safetensors"
PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")
REFETCH = "Download or copy the model again."

# Both functions take a file name relative to the model's folder, which may be remote.
Has = Callable[[str], bool]
Read = Callable[[str], Any]
# A function that returns the tensor names in a safetensors file, from its header.
TensorsIn = Callable[[str], Collection[str]]

# Matches optimizer state and adapter matrices, whose names extend those of real weights.
_NOT_A_WEIGHT = re.compile(r"\.(weight|bias)\.|lora_|exp_avg|momentum|optimizer")


@dataclass(frozen=True)
class WeightFiles:
    # If two files hold the same tensor, the later wins. Empty if `from_pretrained` finds none.
    files: list[str]
    index: str | None = None
    # The index's weight map, or None if loaders ignore the index.
    weight_map: dict[str, str] | None = None
    # The dtype in the index's metadata, which few indexes have.
    dtype: str | None = None
    # Maps each tensor that we take from a file that `from_pretrained` never opens to that file.
    unlisted: dict[str, str] = field(default_factory=dict)

    @cached_property
    def _unlisted_files(self) -> set[str]:
        return {*self.unlisted.values()}

    def takes(self, file: str, tensor: str) -> bool:
        """Return whether this copy of a tensor is the model's. Unlisted files may hold others."""
        return file not in self._unlisted_files or self.unlisted.get(tensor) == file

    @property
    def first(self) -> str:
        """The file that `from_pretrained` opens first."""
        return SINGLE if SINGLE in self.files and not self.weight_map else self.files[0]


def find_weights(names: Collection[str], read: Read, tensors_in: TensorsIn) -> WeightFiles:
    """Find the weight files, including unlisted ones that hold MTP layers or a vision encoder.

    `names` lists the files that exist. The result may also name missing files, if the config or the
    index refers to them.
    """
    found = listed_weights(names.__contains__, read)
    others = [name for name in _safetensors_at_top(names) if name not in found.files]
    if not others or "config.json" not in names or not found.files or {*found.files} - {*names}:
        return found
    parts = OptionalParts(read("config.json"))
    if not parts.promised or (found.weight_map and not parts.lacking(found.weight_map)):
        return found
    listed_tensors = {name for file in found.files for name in tensors_in(file)}
    unlisted = _find_unlisted(parts, listed_tensors, others, tensors_in)
    return replace(found, files=[*found.files, *sorted({*unlisted.values()})], unlisted=unlisted)


def _find_unlisted(
    parts: OptionalParts, listed_tensors: set[str], files: list[str], tensors_in: TensorsIn
) -> dict[str, str]:
    """Map each tensor of a declared part that the listed files lack to the file that holds it."""
    lacking = parts.lacking(listed_tensors)
    contents = {file: tensors_in(file) for file in files} if lacking else {}
    # A file with decoder layers belongs to another copy of the model, as do its sibling shards.
    copies = {_save_of(file) for file in contents if any(map(parts.is_in_decoder, contents[file]))}
    unlisted: dict[str, str] = {}
    for file in sorted(contents, key=lambda file: file != MTP_FILE):
        if _save_of(file) in copies or any(map(_NOT_A_WEIGHT.search, contents[file])):
            continue
        for name in sorted(name for name in contents[file] if name not in listed_tensors):
            is_wanted = parts.part_of(name) in lacking
            if is_wanted and unlisted.setdefault(name, file) not in (file, MTP_FILE):
                raise Refusal(
                    f"config.json describes {name}, which no index lists, and both "
                    f"{unlisted[name]} and {file} hold it.",
                    "Move the one that is not part of the model out of its folder.",
                )
    return unlisted


def _save_of(file: str) -> str:
    """Return a name that all the shards of one saved model share."""
    return re.sub(r"\d+-of-", "", file)


def listed_weights(has: Has, read: Read) -> WeightFiles:
    """Return the files that `from_pretrained` opens."""
    named = read("config.json").get(WEIGHTS_KEY) if has("config.json") else None
    if named is not None:
        _refuse_stray_name("config.json", named, (".safetensors", ".safetensors.index.json"))
        is_index = named.endswith(".json") and has(named)
        return indexed(named, read(named)) if is_index else WeightFiles([named])
    if not has(SINGLE):
        return indexed(INDEX, read(INDEX)) if has(INDEX) else WeightFiles([])
    # An index that lists model.safetensors adds files that only servers load, such as MTP layers.
    # Any other index beside model.safetensors is left over from an earlier save.
    with suppress(Refusal):
        shards = indexed(INDEX, read(INDEX)).files if has(INDEX) else []
        if SINGLE in shards and all(map(has, shards)):
            return WeightFiles([*(shard for shard in shards if shard != SINGLE), SINGLE], INDEX)
    return WeightFiles([SINGLE])


def unindexed_weights(names: Collection[str]) -> list[str]:
    """Return the files that a server would load when `find_weights` finds nothing."""
    if any(name in PICKLED for name in names):
        return []
    return _safetensors_at_top(names)


def _safetensors_at_top(names: Collection[str]) -> list[str]:
    return sorted(name for name in names if name.endswith(".safetensors") and "/" not in name)


def indexed(index: str, content: dict[str, Any]) -> WeightFiles:
    weight_map, metadata = content.get("weight_map"), content.get("metadata")
    if not weight_map or not isinstance(weight_map, dict):
        raise Refusal(f"{index} has no weight_map.", REFETCH)
    for shard in weight_map.values():
        _refuse_stray_name(index, shard, (".safetensors",))
    dtype = metadata.get("dtype") if isinstance(metadata, dict) else None
    return WeightFiles(sorted(set(weight_map.values())), index, weight_map, dtype)


def _refuse_stray_name(file: str, name: Any, endings: tuple[str, ...]) -> None:
    is_path = isinstance(name, str) and name.endswith(endings) and "\\" not in name
    if not is_path or {"", ".", ".."} & {*name.split("/")}:
        raise Refusal(
            f"{file} names the weights {str(name)[:200]!r}.",
            "Weights must be a safetensors file in the model's own folder.",
        )
