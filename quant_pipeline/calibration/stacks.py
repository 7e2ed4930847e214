"""Group equal-sized quantized weights, such as a layer's experts, to process them as one tensor.

The number of launches and syncs then depends on the device's memory, and not on how many experts
the layer has.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from quant_pipeline.devices.copies import stack_on
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.token_mixers import without_numbers
from quant_pipeline.runtime.memory import how_many

# Packing a stack, or comparing it with the files, takes at most this many bytes for each weight.
WORKING_BYTES = 32
# A CPU is quickest on stacks that stay in its caches.
MAX_WEIGHTS_ON_CPU = 1 << 20


def in_stacks(weights: Mapping[str, QuantizedWeight], device: torch.device) -> Iterator[list[str]]:
    """Yield the names of weights that can be stacked, as many at a time as fit on the device."""
    alike = defaultdict(list)
    for name, weight in weights.items():
        alike[without_numbers(name), weight.format, weight.shape, _dtypes(weight)].append(name)
    for (_, _, shape, _), names in alike.items():
        size = math.prod(shape)
        limit = max(1, MAX_WEIGHTS_ON_CPU // size) if device.type == "cpu" else len(names)
        count = how_many(WORKING_BYTES * size, limit, device) if len(names) > 1 else 1
        yield from (names[first : first + count] for first in range(0, len(names), count))


def stacked(weights: Sequence[QuantizedWeight], device: torch.device) -> QuantizedWeight:
    """Stack weights of one format and shape on the device. Their scalars stay on the host."""
    if len({*map(_dtypes, weights)}) > 1:
        weights = [weight.unpacked() for weight in weights]

    def stack(field: str, device: torch.device) -> Tensor | None:
        tensors = [getattr(weight, field) for weight in weights]
        return None if tensors[0] is None else stack_on(tensors, device)

    host = torch.device("cpu")
    return QuantizedWeight(
        weights[0].format,
        stack_on([weight.codes for weight in weights], device),
        stack("block_scales", device),
        stack("tensor_scale", host),
        stack("input_scale", host),
    )


def _dtypes(weight: QuantizedWeight) -> tuple[torch.dtype | None, ...]:
    tensors = weight.codes, weight.block_scales, weight.tensor_scale, weight.input_scale
    return tuple(None if tensor is None else tensor.dtype for tensor in tensors)
