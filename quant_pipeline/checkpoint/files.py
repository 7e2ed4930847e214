"""A model folder's config and safetensors headers, read without torch, locally or remotely."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quant_pipeline.errors import Refusal
from quant_pipeline.fs.lfs import refuse_lfs_pointer

if TYPE_CHECKING:
    from torch import Tensor

INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000
REFETCH = "Download or copy the model again."

# A safetensors dtype: its bits, and torch's name for it.
DTYPES = {
    "BOOL": (8, "bool"),
    "U8": (8, "uint8"),
    "I8": (8, "int8"),
    "F8_E4M3": (8, "float8_e4m3fn"),
    "F8_E5M2": (8, "float8_e5m2"),
    "F8_E8M0": (8, "float8_e8m0fnu"),
    "I16": (16, "int16"),
    "U16": (16, "uint16"),
    "F16": (16, "float16"),
    "BF16": (16, "bfloat16"),
    "I32": (32, "int32"),
    "U32": (32, "uint32"),
    "F32": (32, "float32"),
    "I64": (64, "int64"),
    "U64": (64, "uint64"),
    "F64": (64, "float64"),
}


@dataclass(frozen=True)
class TensorInfo:
    """Where a tensor lies. `start` and `end` count bytes from the start of the file."""

    file: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        raise Refusal(f"{folder} has no config.json.", "Name the folder that holds the model.")
    return read_object(folder / "config.json")


def read_headers(folder: Path) -> dict[str, TensorInfo]:
    """Every tensor of the model, by name."""
    index = _read_index(folder)
    if index is not None:
        files = [folder / shard for shard in sorted(set(index.values()))]
    elif (folder / "model.safetensors").is_file():
        files = [folder / "model.safetensors"]
    else:
        files = sorted(folder.glob("*.safetensors"), key=str)
    if not files:
        raise Refusal(
            f"{folder} has no safetensors weights.",
            "Other weight files can run code and are never read: convert them to safetensors.",
        )
    tensors: dict[str, TensorInfo] = {}
    for file in files:
        tensors |= read_header(file)
    if absent := sorted((index or {}).keys() - tensors.keys()):
        raise Refusal(f"{INDEX} in {folder} lists {absent[0]}, which no shard holds.", REFETCH)
    return tensors


def tensor_names(folder: Path) -> list[str] | None:
    """The names in the index or the files. None for a folder that holds only a config."""
    if (index := _read_index(folder)) is not None:
        return list(index)
    return list(read_headers(folder)) if any(folder.glob("*.safetensors")) else None


def read_header(file: Path) -> dict[str, TensorInfo]:
    if not file.is_file():
        raise Refusal(f"The shard {file} is missing.", REFETCH)
    size = file.stat().st_size
    with file.open("rb") as stream:
        start = stream.read(8)
        length = int.from_bytes(start, "little")
        if length > MAX_HEADER_BYTES:
            refuse_lfs_pointer(file, start + stream.read(64))
            raise Refusal(
                f"{file} is not a safetensors file: it declares a header of {length:,} bytes, "
                f"and the limit is {MAX_HEADER_BYTES:,}.",
                REFETCH,
            )
        if 8 + length > size:
            raise Refusal(f"{file} is truncated: it ends inside its header.", REFETCH)
        text = stream.read(length)
    try:
        tensors = {
            name: _tensor_info(file, entry, 8 + length)
            for name, entry in json.loads(text).items()
            if name != "__metadata__"
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Refusal(f"{file} has a damaged safetensors header.", REFETCH) from error
    _check_extents(file, tensors, 8 + length, size)
    return tensors


def read_tensor(info: TensorInfo) -> "Tensor":
    """Read rather than mapped, so that a finished layer leaves nothing resident."""
    import torch

    raw = torch.empty(info.end - info.start, dtype=torch.uint8)
    with info.file.open("rb") as stream:
        stream.seek(info.start)
        if len(raw) and stream.readinto(raw.numpy().data) != len(raw):
            raise Refusal(f"{info.file} is truncated.", REFETCH)
    return raw.view(getattr(torch, DTYPES[info.dtype][1])).reshape(info.shape)


def _tensor_info(file: Path, entry: dict[str, Any], data_start: int) -> TensorInfo:
    start, end = (data_start + int(offset) for offset in entry["data_offsets"])
    return TensorInfo(file, str(entry["dtype"]), tuple(map(int, entry["shape"])), start, end)


def _check_extents(file: Path, tensors: dict[str, TensorInfo], position: int, size: int) -> None:
    for name, info in sorted(tensors.items(), key=lambda item: (item[1].start, item[1].end)):
        if info.end > size:
            raise Refusal(f"{file} is truncated: it ends before {name} does.", REFETCH)
        held = 8 * (info.end - info.start)
        needed = math.prod(info.shape) * DTYPES[info.dtype][0] if info.dtype in DTYPES else held
        if info.start != position or held != needed or min(info.shape, default=0) < 0:
            raise Refusal(f"{file} is inconsistent: {name} doesn't fit its bytes.", REFETCH)
        position = info.end


def _read_index(folder: Path) -> dict[str, str] | None:
    if not (folder / INDEX).is_file():
        return None
    index = read_object(folder / INDEX).get("weight_map")
    if not isinstance(index, dict):
        raise Refusal(f"{folder / INDEX} has no weight_map.", REFETCH)
    for shard in index.values():
        if not (isinstance(shard, str) and shard.endswith(".safetensors")) or {"/", "\\"} & {
            *shard
        }:
            raise Refusal(
                f"{folder / INDEX} names the shard {shard!r}.",
                "A shard must be a safetensors file in the model's own folder.",
            )
    return index


def read_object(file: Path) -> dict[str, Any]:
    content = file.read_bytes()
    refuse_lfs_pointer(file, content)
    if json.detect_encoding(content) != "utf-8":
        raise Refusal(
            f"{file} has a byte-order mark or is not UTF-8, so transformers can't read it.",
            "Save it as plain UTF-8.",
        )
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{file} is not valid JSON: {error}.", REFETCH) from error
    if not isinstance(value, dict):
        raise Refusal(f"{file} does not hold a JSON object.", REFETCH)
    return value
