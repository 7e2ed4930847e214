"""Streams and events. All work finishes at once, but a use that nothing has waited for is noted.

A `Work` is a stream and a time. It is ordered before another stream's next launch, or before the
host's next step, only if that stream or the host has waited for it, directly or not.
"""

from collections import Counter
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

import torch

from tests.standin_gpu import ledger, runtime

_clock = count(1)


class Stream:
    def __init__(self, device=None, priority=0):
        self.gpu = runtime.number(device)
        self.device = torch.device("cuda", self.gpu)
        # For each other stream, the last time up to which this one has waited for its work.
        self.waited = Counter()

    def __enter__(self):
        self._scope = using(self)
        self._scope.__enter__()
        return self

    def __exit__(self, *error):
        self._scope.__exit__(*error)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.waited |= event.after

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self.record_event().synchronize()

    def query(self):
        return self.record_event().query()


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.after = Counter()

    def record(self, stream=None):
        stream = stream or current()
        self.after = stream.waited | Counter({stream: next(_clock)})

    def wait(self, stream=None):
        (stream or current()).wait_event(self)

    def query(self):
        ledger.machine.finished |= self.after
        return True

    def synchronize(self):
        ledger.count("syncs")
        self.query()


class Work(NamedTuple):
    stream: Stream
    time: int

    def is_finished(self):
        finished = ledger.machine.finished
        return max(finished[self.stream], finished[self.stream.gpu]) > self.time

    def precedes(self, stream):
        return stream is self.stream or stream.waited[self.stream] > self.time or self.is_finished()


def new_work(gpu):
    return Work(current(gpu), next(_clock))


def default(device=None):
    gpu, streams = runtime.number(device), ledger.machine.default_streams
    return streams.get(gpu) or streams.setdefault(gpu, Stream(gpu))


def current(device=None):
    gpu = runtime.number(device)
    return _chosen().get(gpu) or default(gpu)


def _chosen():
    return vars(ledger.machine.thread).setdefault("streams", {})


@contextmanager
def using(stream):
    if stream is None:
        yield
        return
    before, _chosen()[stream.gpu] = current(stream.gpu), stream
    try:
        with runtime.using(stream.gpu):
            yield
    finally:
        _chosen()[stream.gpu] = before


def synchronize(device=None):
    ledger.count("syncs")
    ledger.machine.finished[runtime.number(device)] = next(_clock)


def patches():
    yield torch.cuda, "Stream", Stream
    yield torch.cuda, "Event", Event
    yield torch.cuda, "stream", using
    yield torch.cuda, "default_stream", default
    for module in (torch.cuda, torch.accelerator):
        yield module, "current_stream", current
        yield module, "synchronize", synchronize
