"""A GPU's tensors, and pinned ones, are plain CPU tensors whose storage carries an `Allocation`."""

import torch
from torch import Tensor

from tests.standin_gpu import ledger, runtime, streams
from tests.standin_gpu.runtime import HOST


class Allocation:
    def __init__(self, gpu, size):
        self.machine, self.gpu, self.size = ledger.machine, gpu, 0
        # The last work that wrote it, and each stream's last work that used it.
        self.written, self.uses = None, {}
        self.own_stream = None if gpu is HOST else streams.current(gpu)
        self.recorded_streams = {self.own_stream}
        machine = self.machine
        if gpu is not HOST and machine.allocated[gpu] + size > machine.memory:
            ledger.fault("CUDA out of memory.", torch.OutOfMemoryError)
        if not any(machine.peak.values()) or (gpu is not HOST and not machine.peak[gpu]):
            ledger.count(f"contexts on cuda:{runtime.current() if gpu is HOST else gpu}")
        self.size = size
        machine.allocated[gpu] += size
        machine.reserved[gpu] = max(machine.reserved[gpu], machine.allocated[gpu])
        machine.peak[gpu] = max(machine.peak[gpu], machine.allocated[gpu])

    def use(self, work, writes):
        if self.machine is not ledger.machine:  # The product cached it during an earlier test.
            return
        if not all(earlier.precedes(work.stream) for earlier in self._conflicts(writes)):
            ledger.hazard("a stream uses a tensor without waiting for another stream's work on it")
        self.uses[work.stream] = work
        self.written = work if writes else self.written

    def use_on_host(self, writes):
        if not all(earlier.is_finished() for earlier in self._conflicts(writes)):
            ledger.hazard("the host uses pinned memory without waiting for its copy")

    def _conflicts(self, writes):
        if self.machine is not ledger.machine:  # A cached table outlives an earlier test's machine.
            return []
        return [*self.uses.values()] if writes else filter(None, [self.written])

    def __del__(self):
        self.machine.allocated[self.gpu] -= self.size
        # torch gives a freed block to the next allocation on its own stream, at once.
        if self.own_stream and self.machine is ledger.machine:
            for stream in self.uses.keys() - self.recorded_streams:
                if not self.uses[stream].precedes(self.own_stream):
                    ledger.hazard("a tensor is freed while another stream uses it")


def allocation_of(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "standin", None)


def gpu_of(tensor):
    """Return None for a tensor on the host."""
    allocation = allocation_of(tensor)
    return allocation and allocation.gpu


def name_of(gpu):
    return "cpu" if gpu is HOST else f"cuda:{gpu}"


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def place(result, gpu, work=None):
    """Put the new tensors in `result` on a GPU, as written by `work`."""
    for tensor in tensors_in([result]):
        if gpu is not HOST and not tensor.is_meta and allocation_of(tensor) is None:
            storage = tensor.untyped_storage()
            storage.standin = Allocation(gpu, storage.nbytes())
            if work:
                storage.standin.use(work, writes=True)
    return result


def pin(tensor):
    runtime.start()
    storage = tensor.untyped_storage()
    storage.standin = Allocation(HOST, storage.nbytes())
    ledger.count("bytes pinned", tensor.nbytes)
    return tensor


def is_pinned(tensor):
    allocation = allocation_of(tensor)
    return allocation is not None and allocation.gpu is HOST


def use(tensors, work, writes=False):
    """Note that `work` reads or writes the tensors. Without it, the host does."""
    for allocation in filter(None, map(allocation_of, tensors)):
        if work:
            allocation.use(work, writes)
        elif allocation.gpu is HOST:
            allocation.use_on_host(writes)
