"""Ranks are the processes that share one model's work, each on its own device.

Every rank runs the same code on its share of the sequences, rows or experts. A single process is a
group of one rank, so callers need no special case for it.
"""

import io
import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from quant_pipeline.devices.copies import to_host
from quant_pipeline.process.context import set_to

T = TypeVar("T")

# The parent ends all ranks if one dies, so this timeout only has to outlast the slowest step.
PATIENCE = timedelta(hours=12)
# Each tensor in a message starts at a multiple of the widest dtype's size.
ALIGNMENT = 8
MERGED_PARTS = 8


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        """Whether this is rank 0, the only rank that writes files and shows progress."""
        return self.index == 0

    def share(self, size: int, unit: int = 1) -> slice:
        """Return this rank's slice of `size` items, in whole units. Later ranks may get none."""
        units = -(-size // unit)
        first, last = (-(-units * place // self.count) for place in (self.index, self.index + 1))
        return slice(min(first * unit, size), min(last * unit, size))

    def sum_(self, tensor: Tensor) -> Tensor:
        return tensor

    def gather(self, value: T, to_first: bool = False) -> list[T]:
        """Return every rank's value, in order. Tensors arrive on the kind of device they left.

        With `to_first`, the other ranks get only their own value.
        """
        return [value]

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send each rank its run of `rows`, and return the runs that arrive, in order of rank."""
        return rows

    def merge_on_first(self, values: Mapping[str, T]) -> dict[str, T]:
        """Give rank 0 the entries of all ranks. The others keep only their own.

        They are sent in parts, because each passes through the device.
        """
        merged, names = dict(values), list(values)
        for part in range(MERGED_PARTS if self.count > 1 else 0):
            own = {name: merged[name] for name in names[part::MERGED_PARTS]}
            for theirs in self.gather({} if self.is_first else own, to_first=True):
                merged = theirs | merged
        return merged

    def join(self, own: list[Tensor], axis: int, size: int) -> Tensor:
        """Concatenate all ranks' pieces along `axis`. Each rank passes its `share` of `size`."""
        whole = torch.cat([piece for pieces in self.gather(own) for piece in pieces], axis)
        assert whole.shape[axis] == size
        return whole

    def wait(self) -> None:
        self.gather(None)


_current: ContextVar[Ranks | None] = ContextVar("ranks", default=None)


def ranks() -> Ranks:
    return _current.get() or Ranks()


def acting_as(rank: Ranks) -> AbstractContextManager[None]:
    return set_to(_current, rank)


@contextmanager
def joined(index: int, devices: list[str], meeting: Path) -> Iterator[None]:
    """Join a process group on this machine. The ranks rendezvous through the file `meeting`."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    device = torch.device(devices[index])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=dist.FileStore(str(meeting), len(devices)),
        rank=index,
        world_size=len(devices),
        timeout=PATIENCE,
    )
    with acting_as(_Group(index, len(devices), str(device))):
        yield


@dataclass(frozen=True)
class _Group(Ranks):
    device: str = "cpu"

    def sum_(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor)
        return tensor

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arriving = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arriving, rows.contiguous(), received, sent)
        return arriving

    def gather(self, value: T, to_first: bool = False) -> list[T]:
        """Send tensors separately from the pickle, in one buffer per rank, over the GPU links."""
        packer = Packer(file := io.BytesIO())
        packer.dump(value)
        outlines: list[Any] = [None] * self.count
        dist.all_gather_object(outlines, (file.getvalue(), packer.size))
        values = []
        for sender, (outline, size) in enumerate(outlines):
            buffer = torch.empty(size, dtype=torch.uint8, device=self.device)
            for start, tensor in packer.tensors if sender == self.index else ():
                _view(buffer, start, tensor.dtype, tensor.shape).copy_(tensor)
            if size:
                dist.broadcast(buffer, sender)
            if sender == self.index:
                values.append(value)
            elif self.is_first or not to_first:
                values.append(_Unpacker(outline, buffer).load())
        return values


class Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[tuple[int, Tensor]] = []
        self.size = 0

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        self.tensors.append((start := self.size, value))
        self.size += -(-value.nbytes // ALIGNMENT) * ALIGNMENT
        return start, value.dtype, value.shape, value.is_cpu


class _Unpacker(pickle.Unpickler):
    def __init__(self, outline: bytes, buffer: Tensor) -> None:
        super().__init__(io.BytesIO(outline))
        self.buffer = buffer

    def persistent_load(self, place: Any) -> Tensor:
        *layout, on_host = place
        tensor = _view(self.buffer, *layout)
        return to_host(tensor) if on_host else tensor


def _view(buffer: Tensor, start: int, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return buffer[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)
