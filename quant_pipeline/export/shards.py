"""Write safetensors shards as tensors arrive, so that memory does not grow with the model."""

import json
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

# Small models get one file. In large models every layer exceeds this size and gets its own file.
SHARD_BYTES = 32 * 2**20


class ShardWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.total_bytes = 0
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._shards: list[list[str]] = []

    def add(self, tensors: dict[str, Tensor]) -> None:
        """Tensors that are added together share a shard."""
        # Fused linear layers share their scale tensors, and safetensors refuses shared memory.
        self._pending |= {
            name: tensor.cpu().contiguous() if tensor.ndim > 1 else tensor.cpu().clone()
            for name, tensor in tensors.items()
        }
        self._pending_bytes += sum(tensor.nbytes for tensor in tensors.values())
        if self._pending_bytes >= SHARD_BYTES:
            self._flush()

    def close(self) -> None:
        """Rename the shards to their standard names, which include the count, and index them."""
        self._flush()
        count = len(self._shards)
        if count == 1:
            self._unnamed(0).rename(self.folder / "model.safetensors")
            return
        files: dict[str, str] = {}
        for number, names in enumerate(self._shards):
            file = f"model-{number + 1:05}-of-{count:05}.safetensors"
            self._unnamed(number).rename(self.folder / file)
            files |= dict.fromkeys(names, file)
        index = {"metadata": {"total_size": self.total_bytes}, "weight_map": files}
        text = json.dumps(index, indent=2, sort_keys=True)
        (self.folder / "model.safetensors.index.json").write_text(text + "\n")

    def _flush(self) -> None:
        if self._pending:
            file = self._unnamed(len(self._shards))
            save_file(self._pending, file, metadata={"format": "pt"})
            # safetensors makes its files private, and servers often run as another user.
            file.chmod(self.folder.stat().st_mode & 0o666)
            self._shards.append(list(self._pending))
            self.total_bytes += self._pending_bytes
            self._pending, self._pending_bytes = {}, 0

    def _unnamed(self, number: int) -> Path:
        return self.folder / f"shard-{number}.partial"
