"""Stack the quantized weights of a layer's experts, to dequantize, pack or check them together."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from quant_pipeline.devices.copies import stack_on
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.token_mixers import without_numbers
from quant_pipeline.runtime.stacks import stack_slices


def in_stacks(weights: Mapping[str, QuantizedWeight], device: torch.device) -> Iterator[list[str]]:
    """Yield the names of weights that can be stacked, as many at a time as fit on the device."""
    alike = defaultdict(list)
    for name, weight in weights.items():
        alike[without_numbers(name), weight.format, weight.shape, _dtypes(weight)].append(name)
    for (_, _, shape, _), names in alike.items():
        yield from (names[part] for part in stack_slices(len(names), math.prod(shape), device))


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
