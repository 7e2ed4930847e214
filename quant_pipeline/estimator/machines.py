"""The machines that a run can be estimated for. Imports no torch."""

import re
from dataclasses import dataclass, replace

from quant_pipeline.errors import Refusal

MOST_GPUS = 16


@dataclass(frozen=True)
class Machine:
    """Rates are sustained ones, in operations or bytes a second."""

    name: str
    # Of one device.
    memory: float
    float32: float
    bfloat16: float
    elementwise: float
    # Between two devices.
    links: float
    is_gpu: bool = True
    count: int = 1
    host_memory: float = 128e9
    host_elementwise: float = 10e9
    pinned: float = 25e9
    pageable: float = 2e9
    disk: float = 1e9
    # The least that one operation takes, from Python.
    launch_seconds: float = 10e-6


# Assumed, at two thirds to three quarters of the makers' peaks. `benchmarks.gpu` tests them.
GPUS = {
    one.name: one
    for one in (
        Machine("a100", 85e9, 14e12, 220e12, 1.5e12, 150e9, pinned=20e9),
        Machine("h100", 85e9, 50e12, 650e12, 2.5e12, 250e9),
        Machine("h200", 150e9, 50e12, 650e12, 3.6e12, 250e9),
        Machine("b200", 191e9, 55e12, 1500e12, 5.5e12, 500e9),
        Machine("rtx4090", 25e9, 55e12, 120e12, 0.75e12, 10e9, pinned=20e9, host_memory=64e9),
    )
}


def parse_machine(text: str) -> Machine:
    """From `h100` or `8xh100`."""
    found = re.fullmatch(r"\s*(?:([0-9]{1,4})\s*x)?(.*)", text.lower(), re.DOTALL)
    assert found
    count, name = int(found[1] or 1), re.sub(r"[\s_-]", "", found[2])
    if name not in GPUS or not 1 <= count <= MOST_GPUS:
        raise Refusal(
            f"--calibrate-on can't be {text!r}.",
            f"Choose from {', '.join(GPUS)}, or up to {MOST_GPUS} of one, as in 8xh100.",
        )
    return replace(GPUS[name], name=f"{count}x{name}" if count > 1 else name, count=count)
