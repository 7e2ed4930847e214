"""Write a safetensors file and compute its digest, in one pass over the tensors.

The bytes are those that `safetensors.torch.save_file` writes. That function gives no access to
them, so hashing its file would take another pass over the disk.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from quant_pipeline.checkpoint.files import DTYPES

DTYPE_NAMES = {getattr(torch, name): dtype for dtype, (_, name) in DTYPES.items()}
# safetensors puts wider dtypes first, which aligns every tensor.
_POSITIONS = {dtype: -position for position, dtype in enumerate(DTYPE_NAMES)}


def write_tensors(file: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """Write host tensors, which may share memory. The file appears only once it is on the disk."""
    # Imported here so that the numerical core can be imported without the storage libraries.
    from quant_pipeline.fs.digests import remember_written

    names = sorted(tensors, key=lambda name: (_POSITIONS[tensors[name].dtype], name))
    header = _header({name: tensors[name] for name in names}, metadata)
    digest, unfinished = hashlib.sha256(), file.with_suffix(".partial")
    try:
        with unfinished.open("wb") as stream:
            for block in chain([header], (_bytes_of(tensors[name]) for name in names)):
                stream.write(block)
                digest.update(block)
            stream.flush()
            os.fsync(stream.fileno())
        unfinished.replace(file)
    finally:
        unfinished.unlink(missing_ok=True)
    remember_written(file, digest.hexdigest())


def _header(tensors: dict[str, Tensor], metadata: dict[str, str]) -> memoryview:
    entries: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for name, tensor in tensors.items():
        entries[name] = {
            "dtype": DTYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (start, start + tensor.nbytes),
        }
        start += tensor.nbytes
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return memoryview(len(text).to_bytes(8, "little") + text)


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data
