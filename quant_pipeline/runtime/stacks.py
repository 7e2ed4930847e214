"""Divide equal-sized matrices, such as a layer's experts, into stacks that fit on the device.

The number of launches and syncs then depends on the device's memory, and not on how many experts
the layer has.
"""

import torch

from quant_pipeline.runtime.memory import how_many

# Decoding, rounding, packing or comparing a stack takes at most this many bytes for each weight.
WORKING_BYTES = 32
# A CPU is quickest on stacks that stay in its caches.
MAX_WEIGHTS_ON_CPU = 1 << 20


def stack_slices(count: int, size: int, device: torch.device, unit: int = 1) -> list[slice]:
    """Divide `count` matrices of `size` weights each, keeping every `unit` of them together."""
    limit = count // unit
    if device.type == "cpu":
        limit = min(limit, MAX_WEIGHTS_ON_CPU // (unit * size))
    step = unit * (how_many(WORKING_BYTES * unit * size, limit, device) if limit > 1 else 1)
    return [slice(first, first + step) for first in range(0, count, step)]
