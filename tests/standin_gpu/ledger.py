"""The stand-in machine's settings and state, and the events on it. This imports no torch."""

import atexit
import json
import os
import sys
import threading
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

# Each event is charged to the nearest caller in this package.
PACKAGE = "/quant_pipeline/"


@dataclass
class Machine:
    """The settings, which STANDIN_GPUS and so on also set, and this process's use of the GPUs."""

    gpus: int = 2
    memory: int = 81559 * 2**20
    capability: float = 9.0
    # The share of values whose last bit changes on each run, in a sum that has no fixed order.
    jitter: float = 0.0

    def __post_init__(self):
        # Bytes for each GPU, and under None for pinned host memory. Like torch's allocators, the
        # stand-in keeps freed memory reserved until its cache is emptied.
        self.allocated, self.reserved, self.peak = Counter(), Counter(), Counter()
        # The process that initialized CUDA, and where it did.
        self.started = None
        # Each thread has its own current device and current streams.
        self.thread = threading.local()
        self.default_streams = {}
        # For each stream or whole GPU, the last time up to which the host has waited for its work.
        self.finished = Counter()

    @classmethod
    def from_environment(cls):
        kinds = cls.__annotations__.items()
        given = [(name, kind, os.environ.get(f"STANDIN_{name.upper()}")) for name, kind in kinds]
        return cls(**{name: kind(float(text)) for name, kind, text in given if text})

    @property
    def major_minor(self):
        return divmod(round(10 * self.capability), 10)


class Events(defaultdict):
    """Counts by kind of event, and then by file and line. Print it to see the busiest lines."""

    def __init__(self):
        super().__init__(Counter)

    @property
    def launches(self):
        return self["launches"].total()

    @property
    def syncs(self):
        return self["syncs"].total()

    @property
    def problems(self):
        return {kind: [*at] for kind, at in self.items() if kind.startswith(("fault", "hazard"))}

    def __str__(self):
        return "\n".join(
            f"{kind}: {places.total():,}. "
            + ", ".join(f"{place} ({count:,})" for place, count in places.most_common(6))
            for kind, places in sorted(self.items())
        )

    __repr__ = __str__


machine = None
_recordings = {}
_log, _logged = None, Events()


@contextmanager
def recording():
    """Yield the events of the enclosed code, in any thread."""
    events = Events()
    _recordings[id(events)] = events
    try:
        yield events
    finally:
        del _recordings[id(events)]


def place():
    frame = sys._getframe(1)
    while frame and PACKAGE not in frame.f_code.co_filename:
        frame = frame.f_back
    if frame is None:
        return "elsewhere"
    return f"{frame.f_code.co_filename.rpartition(PACKAGE)[2]}:{frame.f_lineno}"


def count(kind, amount=1):
    where = place()
    is_new = where not in _logged.get(kind, ())
    for events in [*_recordings.values()]:
        events[kind][where] += amount
    # A forked process is killed without warning, so the log gets each new place at once.
    if is_new and _log:
        _append_to_log({kind: {where: 0}})


def hazard(what):
    """Note something that CUDA allows, and that is probably a mistake."""
    count(f"hazard: {what}")


def fault(message, kind=RuntimeError):
    """Raise CUDA's error, and note it too, because the caller may swallow it."""
    count(f"fault: {message}")
    raise kind(message)


def start_log(folder):
    global _log
    if folder:
        _log, _recordings[id(_logged)] = Path(folder), _logged
        _log.mkdir(parents=True, exist_ok=True)
        atexit.register(lambda: _logged and _append_to_log(_logged))
        os.register_at_fork(after_in_child=_logged.clear)


def _append_to_log(events):
    with (_log / f"{os.getpid()}.jsonl").open("a") as file:
        file.write(json.dumps(events) + "\n")


def read_log(folder):
    """Add up every process's events. A forked process gives its places, with counts of 0."""
    events = Events()
    for file in Path(folder).glob("*.jsonl"):
        for line in file.read_text().splitlines():
            for kind, places in json.loads(line).items():
                events[kind].update(places)
    return events
