"""Which files hold the weights that `from_pretrained` would load.

It takes the first of these that there is (transformers 5.23, `_get_resolved_checkpoint_files`):
the file or index that config.json names, the single file, the index, and pickles.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from quant_pipeline.errors import Refusal

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
WEIGHTS_KEY = "transformers_weights"
PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")

# Both take a file's name within the model's folder, wherever that is.
Has = Callable[[str], bool]
Read = Callable[[str], Any]


@dataclass(frozen=True)
class WeightFiles:
    # Where two hold the same tensor, the later counts. Empty if `from_pretrained` finds none.
    files: list[str]
    index: str | None = None
    # The index's content, unless loaders go by the files alone.
    weight_map: dict[str, str] | None = None
    # What the index says of the weights. Few do.
    dtype: str | None = None

    @property
    def first(self) -> str:
        """The file that `from_pretrained` opens first."""
        return SINGLE if SINGLE in self.files and not self.weight_map else self.files[0]


def find_weights(has: Has, read: Read) -> WeightFiles:
    """The files that a config or an index names may be missing."""
    named = read("config.json").get(WEIGHTS_KEY) if has("config.json") else None
    if named is not None:
        _refuse_stray_name("config.json", named, (".safetensors", ".safetensors.index.json"))
        is_index = named.endswith(".json") and has(named)
        return indexed(named, read(named)) if is_index else WeightFiles([named])
    if not has(SINGLE):
        return indexed(INDEX, read(INDEX)) if has(INDEX) else WeightFiles([])
    # An index that lists the single file adds what only servers load, such as a prediction head.
    # Any other is left over from an earlier save.
    with suppress(Refusal):
        shards = indexed(INDEX, read(INDEX)).files if has(INDEX) else []
        if SINGLE in shards and all(map(has, shards)):
            return WeightFiles([*(shard for shard in shards if shard != SINGLE), SINGLE], INDEX)
    return WeightFiles([SINGLE])


def unindexed_weights(names: Collection[str]) -> list[str]:
    """What a server would load from a folder in which `find_weights` finds nothing."""
    if any(name in PICKLED for name in names):
        return []
    return sorted(name for name in names if name.endswith(".safetensors") and "/" not in name)


def indexed(index: str, content: dict[str, Any]) -> WeightFiles:
    weight_map, metadata = content.get("weight_map"), content.get("metadata")
    if not weight_map or not isinstance(weight_map, dict):
        raise Refusal(f"{index} has no weight_map.", "Download or copy the model again.")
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
