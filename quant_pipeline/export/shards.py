"""Write safetensors shards as tensors arrive, so that memory does not grow with the model."""

import json
from collections import deque
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from torch import Tensor

from quant_pipeline.checkpoint.files import TensorInfo, read_header
from quant_pipeline.checkpoint.writing import write_tensors
from quant_pipeline.fs.background import Background
from quant_pipeline.fs.digests import keeping_digest

# A shard ends once it has reached some size between these. A small model gets one file. The upper
# limit bounds host memory, which holds one shard that is being filled and one being written.
SHARD_BYTES, MAX_SHARD_BYTES = 32 * 2**20, 4 * 2**30
# The hub advises under 100 files in a commit, and a release may have two layouts.
MAX_SHARDS = 40


def shard_bytes(sizes: Sequence[float]) -> int:
    """Return the size at which to end a shard, given the sizes of what will be added, in order."""

    def shard_count(limit: int) -> int:
        count, pending = 0, 0.0
        for size in sizes:
            count, pending = (count + 1, 0) if pending + size >= limit else (count, pending + size)
        return count + (pending > 0)

    limit = SHARD_BYTES
    while shard_count(limit) > MAX_SHARDS and limit < MAX_SHARD_BYTES:
        limit *= 2
    return limit


class ShardWriter:
    """Fills one shard while `writer` writes the one before."""

    def __init__(self, folder: Path, limit: int, writer: Background) -> None:
        self.folder, self._limit, self._writer = folder, limit, writer
        # For each call of `add` whose tensors are on the disk: their places, by the file's header.
        self.written: deque[dict[str, TensorInfo]] = deque()
        # The arguments of `add` for the next shard, and the names in the one that is being written.
        self._pending: list[dict[str, Tensor]] = []
        self._writing: list[list[str]] = []
        self._pending_bytes = self._total_bytes = 0
        self._shards: list[list[str]] = []

    def add(self, tensors: dict[str, Tensor]) -> None:
        """Add tensors from host memory. Those that are added together share a shard."""
        self._pending.append(tensors)
        self._pending_bytes += sum(tensor.nbytes for tensor in tensors.values())
        if self._pending_bytes >= self._limit:
            self._flush()

    def finish(self) -> None:
        """Wait until everything that was added is on the disk."""
        self._flush()
        self._collect()

    def name_files(self) -> None:
        """Rename the shards to their standard names, which include the count, and index them."""
        count = len(self._shards)
        files: dict[str, str] = {}
        for number, names in enumerate(self._shards):
            part = f"-{number + 1:05}-of-{count:05}" if count > 1 else ""
            file = self.folder / f"model{part}.safetensors"
            with keeping_digest(self._unnamed(number), file):
                self._unnamed(number).rename(file)
            files |= dict.fromkeys(names, file.name)
        if count > 1:
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": files}
            text = json.dumps(index, indent=2, sort_keys=True)
            (self.folder / "model.safetensors.index.json").write_text(text + "\n")

    def _flush(self) -> None:
        self._collect()
        if tensors := {name: part[name] for part in self._pending for name in part}:
            file = self._unnamed(len(self._shards))
            self._writer.submit(partial(write_tensors, file, tensors, {"format": "pt"}))
            self._shards.append(list(tensors))
        self._writing, self._pending = [list(part) for part in self._pending], []
        self._total_bytes += self._pending_bytes
        self._pending_bytes = 0

    def _collect(self) -> None:
        self._writer.wait()
        header = read_header(self._unnamed(len(self._shards) - 1)) if any(self._writing) else {}
        self.written += ({name: header[name] for name in names} for names in self._writing)
        self._writing = []

    def _unnamed(self, number: int) -> Path:
        return self.folder / f"shard-{number}.unnamed"
