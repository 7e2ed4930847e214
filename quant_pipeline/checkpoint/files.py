"""Read a local or remote model's config and safetensors headers, without importing torch."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from quant_pipeline.checkpoint.config import Config, declared_dtype
from quant_pipeline.checkpoint.shards import holders, reconcile_shards, refuse_errors
from quant_pipeline.checkpoint.weight_files import (
    INDEX,
    REFETCH,
    WeightFiles,
    find_weights,
    indexed,
    listed_weights,
)
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.lfs import refuse_lfs_pointer
from quant_pipeline.schema.findings import Finding
from quant_pipeline.schema.rules import RULES, summarized

if TYPE_CHECKING:
    from torch import Tensor

MAX_HEADER_BYTES = 100_000_000  # The limit of the safetensors format.
MAX_DIMENSIONS = 64  # The most dimensions that torch or numpy allows.
CHUNK_BYTES = 1 << 20

# Maps patterns in safetensors' error messages to explanations for the user.
FAULTS = {
    "header too large": "is not a safetensors file",
    "header too small|invalid header length": "is truncated: it ends inside its header",
    "not fully covered": "is truncated: it ends before its tensors do, or else runs past them",
    "invalid JSON|invalid UTF-8": "has a damaged safetensors header",
    "": "is inconsistent: a tensor doesn't fit its bytes",
}

# Maps each safetensors dtype to its width in bits and its name in torch, in safetensors' order.
DTYPES = {
    "BOOL": (8, "bool"),
    "U8": (8, "uint8"),
    "I8": (8, "int8"),
    "F8_E5M2": (8, "float8_e5m2"),
    "F8_E4M3": (8, "float8_e4m3fn"),
    "F8_E8M0": (8, "float8_e8m0fnu"),
    "I16": (16, "int16"),
    "U16": (16, "uint16"),
    "F16": (16, "float16"),
    "BF16": (16, "bfloat16"),
    "I32": (32, "int32"),
    "U32": (32, "uint32"),
    "F32": (32, "float32"),
    "F64": (64, "float64"),
    "I64": (64, "int64"),
    "U64": (64, "uint64"),
}


@dataclass(frozen=True)
class TensorInfo:
    """A stored tensor's location. `start` and `end` are byte offsets from the start of the file."""

    file: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


def no_model_at_top(place: str, model_folders: list[str]) -> Refusal:
    listing = f": {', '.join(sorted(model_folders)[:4])}" if model_folders else ""
    return Refusal(
        f"{place} has no config.json.", f"Name the folder that holds the model{listing}."
    )


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        raise no_model_at_top(str(folder), [c.parent.name for c in folder.glob("*/config.json")])
    return read_object(folder / "config.json")


def read_headers(folder: Path) -> dict[str, TensorInfo]:
    """Return the location of every tensor by name, and refuse a model with missing weights."""
    found = folder_weights(folder)
    shards = read_shards(folder, found)
    refuse_errors(reconcile_shards({}, found, shards))
    return merged(found, shards)


def read_shards(folder: Path, found: WeightFiles) -> dict[str, dict[str, TensorInfo]]:
    """Return the header of each weight file that exists."""
    files = found.files or sorted(file.name for file in folder.glob("*.safetensors"))
    if not files:
        raise Refusal(
            f"{folder} has no safetensors weights.",
            "Other weight files can run code and are never read: convert them to safetensors.",
        )
    # If no shard exists, read the first one anyway, so that the refusal names it as missing.
    present = [file for file in files if (folder / file).is_file()] or files
    return {file: read_header(folder / file) for file in present}


def merged(found: WeightFiles, shards: dict[str, dict[str, TensorInfo]]) -> dict[str, TensorInfo]:
    """Merge the shards' headers. Of a tensor that is stored twice, the last copy wins."""
    return {name: shards[files[-1]][name] for name, files in holders(found, shards).items()}


def tensor_shapes(folder: Path) -> dict[str, tuple[int, ...] | None] | None:
    """Return each tensor's shape by name, or None if the folder has neither weights nor an index.

    With only an index, a shape is None unless `stand_in_index` recorded it.
    """
    if _has_weights(folder):
        return {name: info.shape for name, info in read_headers(folder).items()}
    if not (listed := _present_weights(folder).weight_map):
        return None
    shapes = _noted_in_index(folder).get("shapes", {})
    return {name: tuple(shapes[name]) if name in shapes else None for name in listed}


def tensor_names(folder: Path) -> list[str] | None:
    """Return the tensor names from the weight files or, if those are absent, from the index."""
    return None if (shapes := tensor_shapes(folder)) is None else list(shapes)


def shard_findings(folder: Path) -> list[Finding]:
    """Report where a source's index and shards disagree, even before its weights are fetched."""
    if not _has_weights(folder):
        noted = _noted_in_index(folder).get("findings", ())
        return [RULES[rule].warning(*fields) for rule, *fields in noted]
    found = folder_weights(folder)
    return list(reconcile_shards(read_config(folder), found, read_shards(folder, found)))


def stand_in_index(
    config: Config, found: WeightFiles, shards: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    """Build an index that stands in for a remote source's weights until they are fetched.

    Its metadata records what the headers showed. `shards` gives the dtype and shape of each tensor
    in each file.
    """
    findings = list(reconcile_shards(config, found, shards))
    refuse_errors(findings)
    places = {name: files[-1] for name, files in holders(found, shards).items()}
    dtypes = {name: dtype for name, (dtype, _) in shards[found.first].items()}
    metadata = {
        "dtype": None if declared_dtype(config) else found.dtype or first_float_dtype(dtypes),
        "files": found.files,
        "shapes": {name: shards[file][name][1] for name, file in places.items()},
        "findings": [(f.rule, f.subject, f.message, f.fix) for f in summarized(findings)],
    }
    return {"metadata": metadata, "weight_map": places}


def _noted_in_index(folder: Path) -> dict[str, Any]:
    return (read_object(folder / INDEX).get("metadata") or {}) if (folder / INDEX).is_file() else {}


def _has_weights(folder: Path) -> bool:
    listed = _listed_weights(folder).files
    return any((folder / name).is_file() for name in listed) or any(folder.glob("*.safetensors"))


def weights_dtype(folder: Path) -> str | None:
    """Return the torch dtype name that `from_pretrained` infers when the config has none."""
    found = _present_weights(folder)
    if found.dtype or not found.files or not (folder / found.first).is_file():
        return found.dtype
    header = read_header(folder / found.first)
    return first_float_dtype({name: info.dtype for name, info in header.items()})


def implied_dtype(folder: Path) -> dict[str, str]:
    """Return the dtype as a cache key entry, if only the weights give it and it isn't bfloat16."""
    dtype = None if declared_dtype(read_config(folder)) else weights_dtype(folder)
    return {"dtype": dtype} if dtype and dtype != "bfloat16" else {}


def first_float_dtype(dtypes: dict[str, str]) -> str | None:
    """Return torch's name for the dtype of a file's first floating-point tensor, in name order."""
    floats = (dtypes[name] for name in sorted(dtypes) if dtypes[name] in ("F16", "BF16", "F32"))
    return next((DTYPES[dtype][1] for dtype in floats), None)


def read_header(file: Path) -> dict[str, TensorInfo]:
    if not file.is_file():
        raise Refusal(f"The shard {file} is missing.", REFETCH)
    size = file.stat().st_size
    if isinstance(file, Path):
        return _parse_header(file, file, size)
    # safetensors opens only local files, so give it a sparse file that holds just the header.
    with file.open("rb") as remote, NamedTemporaryFile() as sparse:
        start = remote.read(8)
        length = int.from_bytes(start, "little")
        sparse.write(start + remote.read(length if length <= MAX_HEADER_BYTES else 64))
        sparse.truncate(size)
        return _parse_header(file, Path(sparse.name), size)


def read_tensor(info: TensorInfo) -> "Tensor":
    return read_stack([info]).view(info.shape)


def read_stack(infos: Sequence[TensorInfo], pin: bool = False) -> "Tensor":
    """Read tensors of one dtype and shape into one stack, in pinned memory if it is for a GPU.

    The files are not memory-mapped, so that nothing stays resident once a layer is finished.
    `safe_open` is avoided because it would parse the shard's whole header again for each tensor.
    """
    import torch

    first = infos[0]
    assert all((info.dtype, info.shape) == (first.dtype, first.shape) for info in infos)
    size = first.end - first.start
    raw = torch.empty(len(infos) * size, dtype=torch.uint8, pin_memory=pin)
    places = iter(raw.numpy().reshape(len(infos), size))
    for file, in_file in groupby(infos, attrgetter("file")):
        with file.open("rb") as stream:
            for info in in_file:
                stream.seek(info.start)
                if size and stream.readinto(next(places).data) != size:
                    raise Refusal(f"{file} is truncated.", REFETCH)
    return raw.view(getattr(torch, DTYPES[first.dtype][1])).view(len(infos), *first.shape)


def read_ahead(infos: Iterable[TensorInfo]) -> None:
    """Pull tensors into the page cache, which all ranks share and the kernel can reclaim."""
    buffer = memoryview(bytearray(4 * CHUNK_BYTES))
    for file, in_file in groupby(
        sorted(infos, key=attrgetter("file", "start")), attrgetter("file")
    ):
        with file.open("rb", buffering=0) as stream:
            for info in in_file:
                for start in range(stream.seek(info.start), info.end, len(buffer)):
                    stream.readinto(buffer[: info.end - start])


def _parse_header(file: Path, local: Path, end: int) -> dict[str, TensorInfo]:
    try:
        with safe_open(local, "numpy", backend="pread") as opened:
            parts = {name: opened.get_slice(name) for name in opened.offset_keys()}
    except SafetensorError as error:
        with local.open("rb") as stream:
            refuse_lfs_pointer(file, stream.read(64))
        fault = next(fault for pattern, fault in FAULTS.items() if re.search(pattern, str(error)))
        raise Refusal(f"{file} {fault}.", REFETCH) from error
    # safetensors doesn't expose offsets. It has verified that the tensors fill the file to its end
    # with no gaps, so they can be computed backwards from the file's size.
    tensors = {}
    for name, part in reversed(parts.items()):
        dtype, shape = part.get_dtype(), tuple(part.get_shape())
        if len(shape) > MAX_DIMENSIONS:
            raise Refusal(f"{file} is inconsistent: {name} has too many dimensions.", REFETCH)
        bits = DTYPES[dtype][0] if dtype in DTYPES else int(re.findall(r"\d+", dtype)[0])
        start = end - math.prod(shape) * bits // 8
        tensors[name], end = TensorInfo(file, dtype, shape, start, end), start
    return dict(reversed(tensors.items()))


def same_values(first: TensorInfo, second: TensorInfo) -> bool:
    """Return whether two tensors have the same bytes.

    Remote ones are compared only by their start.
    """
    is_stored_plainly = type(first) is type(second) is TensorInfo
    if not is_stored_plainly or (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    length = first.end - first.start
    length = length if isinstance(first.file, Path) else min(length, CHUNK_BYTES)
    with first.file.open("rb") as file_a, second.file.open("rb") as file_b:
        file_a.seek(first.start)
        file_b.seek(second.start)
        sizes = (min(CHUNK_BYTES, length - done) for done in range(0, length, CHUNK_BYTES))
        return all(file_a.read(size) == file_b.read(size) for size in sizes)


def folder_weights(folder: Path) -> WeightFiles:
    """Find the weight files of the model in a folder."""
    listed = _listed_weights(folder)
    names = {"config.json", INDEX, *filter(None, [listed.index]), *listed.files}
    names |= {file.name for file in folder.glob("*.safetensors")}
    return find_weights(
        {name for name in names if (folder / name).is_file()},
        lambda name: read_object(folder / name),
        lambda name: read_header(folder / name),
    )


def _listed_weights(folder: Path) -> WeightFiles:
    return listed_weights(
        lambda name: (folder / name).is_file(), lambda name: read_object(folder / name)
    )


def _present_weights(folder: Path) -> WeightFiles:
    """Return the weight files, going by the index alone if they have not been fetched."""
    found = _listed_weights(folder)
    if any((folder / name).is_file() for name in found.files):
        return found
    return (
        indexed(INDEX, read_object(folder / INDEX))
        if (folder / INDEX).is_file()
        else WeightFiles([])
    )


def read_object(file: Path) -> dict[str, Any]:
    value = read_json(file)
    if not isinstance(value, dict):
        raise Refusal(f"{file} does not hold a JSON object.", REFETCH)
    return value


def read_json(file: Path) -> Any:
    content = file.read_bytes()
    refuse_lfs_pointer(file, content)
    if json.detect_encoding(content) != "utf-8":
        raise Refusal(
            f"{file} has a byte-order mark or is not UTF-8, so transformers can't read it.",
            "Save it as plain UTF-8.",
        )
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{file} is not valid JSON: {error}.", REFETCH) from error
