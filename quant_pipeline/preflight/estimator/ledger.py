"""A ledger of the memory, copies and time that the estimator has counted so far."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from quant_pipeline.preflight.estimator.machines import Machine


@dataclass
class Cost:
    # Seconds by category: products, elementwise, launches, python, syncs, copies, links or disk.
    parts: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    operations: float = 0
    # How many kernels are launched, and how many times the host waits for the GPU.
    launches: float = 0
    syncs: float = 0
    # The bytes copied between the host and the GPU.
    copied_bytes: float = 0
    # The bytes that are read from the disk, and written to it.
    read_bytes: float = 0
    written_bytes: float = 0
    peak_bytes: int = 0

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    def add(self, other: "Cost", times: float = 1) -> None:
        for part, seconds in other.parts.items():
            self.parts[part] += times * seconds
        self.operations += times * other.operations
        self.launches += times * other.launches
        self.syncs += times * other.syncs
        self.copied_bytes += times * other.copied_bytes
        self.read_bytes += times * other.read_bytes
        self.written_bytes += times * other.written_bytes
        self.peak_bytes = max(self.peak_bytes, other.peak_bytes)

    def use_disk(
        self, machine: Machine, read: float, written: float = 0, beside: float = 0
    ) -> None:
        """Count disk traffic. It takes only the time that exceeds the other work `beside` it."""
        self.parts["disk"] += max(0, (read + written) / machine.disk - beside)
        self.read_bytes += read
        self.written_bytes += written


@dataclass
class Storage:
    nbytes: int
    on_device: bool
    is_hollow: bool
    is_pinned: bool = False
    # The values of a simulated GPU's storage, unless it is hollow.
    values: torch.UntypedStorage | None = None


# Storages, each with its key.
Allocated = list[tuple[int, Storage]]


class Ledger:
    def __init__(self, machine: Machine, must_fit: bool = False) -> None:
        """With `must_fit`, counting stops as soon as the device's memory runs out."""
        self.machine, self.must_fit, self.cost = machine, must_fit, Cost()
        # A GPU is simulated by the meta device, and a CPU by the real CPU.
        self.device = torch.device("meta" if machine.is_gpu else "cpu")
        self._storages: dict[int, Storage] = {}
        # The live bytes on the device (True) and on the host (False).
        self._live = {True: 0, False: 0}
        self._times, self._watchers = 1, list[Allocated]()

    @property
    def held(self) -> int:
        return self._live[True]

    def memory(self, device: torch.device) -> tuple[int, int]:
        """Return the free and allocated bytes of the simulated machine. This is a `Meter`."""
        if device != self.device:
            return int(self.machine.host_memory) - self._live[False], 0
        held = self._live[True]
        return int(self.machine.memory) - held, held if self.machine.is_gpu else 0

    def storage_of(self, tensor: Tensor) -> Storage | None:
        return self._storages.get(tensor.untyped_storage()._cdata)

    def allocated(
        self, tensor: Tensor, is_hollow: bool, is_pinned: bool = False, is_on_disk: bool = False
    ) -> None:
        raw = tensor.untyped_storage()
        if (key := raw._cdata) in self._storages:
            return
        size = 0 if is_on_disk else raw.nbytes()
        storage = Storage(size, tensor.device == self.device, is_hollow, is_pinned)
        self._storages[key] = storage
        for watcher in self._watchers:
            watcher.append((key, storage))
        self._live[storage.on_device] += storage.nbytes
        self.cost.peak_bytes = max(self.cost.peak_bytes, self._live[True])
        weakref.finalize(raw, self._freed, key).atexit = False
        if self.must_fit and self.cost.peak_bytes > self.machine.memory:
            raise torch.OutOfMemoryError

    def spend(self, part: str, seconds: float, operations: float = 0, copied: int = 0) -> None:
        self.cost.parts[part] += self._times * seconds
        self.cost.operations += self._times * operations
        self.cost.copied_bytes += self._times * copied

    def issue(self, operators: int = 1) -> None:
        """Count Python's time to call some operators."""
        self.spend("python", operators * self.machine.python_seconds)

    def launch(self, part: str, seconds: float, operations: float = 0, count: int = 1) -> None:
        self.spend(part, seconds, operations)
        self.cost.launches += self._times * count

    def sync(self, count: int = 1) -> None:
        """Count the host's waits for the GPU. A CPU has none."""
        if self.machine.is_gpu:
            self.spend("syncs", count * self.machine.sync_seconds)
            self.cost.syncs += self._times * count

    def copy(self, size: int, is_pinned: bool, blocks: bool) -> None:
        """Count a copy between the host and the GPU."""
        rate = self.machine.pinned if is_pinned else self.machine.pageable
        self.spend("copies", self.machine.launch_seconds + size / rate, copied=size)
        self.sync(blocks)

    def incur(self, cost: Cost) -> None:
        """Add a cost whose peak memory comes on top of what is currently allocated."""
        self.cost.add(replace(cost, peak_bytes=self.held + cost.peak_bytes), self._times)

    def read_cached(self, size: float) -> None:
        """Count a copy out of the page cache. Each pass counts its own time on the disk."""
        self.spend("copies", size / self.machine.host_elementwise)

    @contextmanager
    def apart(self) -> Iterator[Cost]:
        """Count the block's work once, into a separate cost that is yielded."""
        outer, self.cost = self.cost, Cost(peak_bytes=self._live[True])
        times, self._times = self._times, 1
        try:
            yield self.cost
        finally:
            self.cost, self._times = outer, times

    @contextmanager
    def repeated(self, times: int) -> Iterator[None]:
        """Count the block, and any memory that it allocates and doesn't free, `times` times."""
        with self.watching() as allocated, self.multiplied(times, allocated):
            yield

    @contextmanager
    def watching(self) -> Iterator[Allocated]:
        """Yield a list of the storages that the block allocates."""
        self._watchers.append(allocated := Allocated())
        try:
            yield allocated
        finally:
            self._watchers.pop()

    @contextmanager
    def multiplied(self, times: int, growing: Allocated) -> Iterator[None]:
        """Count the block `times` times, and also whatever of `growing` is alive at its end.

        For a loop's second round, `growing` is what its first allocated. Memory that only the
        loop's variables held has been freed by then.
        """
        cost, outer = self.cost, self._times
        peak, cost.peak_bytes, self._times = cost.peak_bytes, self._live[True], outer * times
        try:
            yield
        finally:
            before = self._live[True]
            for key, storage in growing:
                if self._storages.get(key) is storage:
                    self._live[storage.on_device] += (times - 1) * storage.nbytes
                    storage.nbytes *= times
            cost.peak_bytes = max(peak, cost.peak_bytes + self._live[True] - before)
            self._times = outer

    def _freed(self, key: int) -> None:
        storage = self._storages.pop(key)
        self._live[storage.on_device] -= storage.nbytes
