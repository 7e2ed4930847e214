"""The machines that a run can be estimated for. This module doesn't import torch."""

import re
from dataclasses import dataclass, replace

from quant_pipeline.errors import Refusal

MAX_GPUS = 16


@dataclass(frozen=True)
class Machine:
    """A machine's capacities and sustained rates, in FLOPs or bytes per second."""

    name: str
    # The memory and rates of one device.
    memory: float
    float32: float
    bfloat16: float
    elementwise: float
    # The bandwidth between two devices.
    links: float
    is_gpu: bool = True
    count: int = 1
    host_memory: float = 128e9
    host_elementwise: float = 10e9
    pinned: float = 25e9
    pageable: float = 2e9
    disk: float = 1e9
    # The minimum time of one operation that is launched from Python.
    launch_seconds: float = 10e-6
    # Python's time for each operator, views included, with the code that runs between operators.
    python_seconds: float = 10e-6
    # What it costs the host to wait for the GPU, beyond the work that it waits for: a round trip
    # over the bus, and the time that the GPU idles until its queue has filled again.
    sync_seconds: float = 50e-6


# These rates are assumed, at two thirds to three quarters of the vendors' peak figures.
# `benchmarks.gpu` tests them.
GPUS = {
    machine.name: machine
    for machine in (
        Machine("a100", 85e9, 14e12, 220e12, 1.5e12, 150e9, pinned=20e9),
        Machine("h100", 85e9, 50e12, 650e12, 2.5e12, 250e9),
        Machine("h200", 150e9, 50e12, 650e12, 3.6e12, 250e9),
        Machine("b200", 191e9, 55e12, 1500e12, 5.5e12, 500e9),
        Machine("rtx4090", 25e9, 55e12, 120e12, 0.75e12, 10e9, pinned=20e9, host_memory=64e9),
    )
}


def parse_machine(text: str) -> Machine:
    """Parse a machine name such as `h100` or `8xh100`."""
    found = re.fullmatch(r"\s*(?:([0-9]{1,4})\s*x)?(.*)", text.lower(), re.DOTALL)
    assert found
    count, name = int(found[1] or 1), re.sub(r"[\s_-]", "", found[2])
    if name not in GPUS or not 1 <= count <= MAX_GPUS:
        raise Refusal(
            f"--calibrate-on can't be {text!r}.",
            f"Choose from {', '.join(GPUS)}, or up to {MAX_GPUS} of one, as in 8xh100.",
        )
    return replace(GPUS[name], name=f"{count}x{name}" if count > 1 else name, count=count)
