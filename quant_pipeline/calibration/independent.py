"""Fitting each linear by itself, to the inputs that it gets in the original model."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from quant_pipeline.calibration.fitting import fit
from quant_pipeline.calibration.gptq import damped
from quant_pipeline.calibration.methods import Method, Methods
from quant_pipeline.calibration.observed import ObservedLayer
from quant_pipeline.calibration.observer import Inputs
from quant_pipeline.formats import Format
from quant_pipeline.formats.hadamard import rotate
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.inventory import Linear

# The most weights and Hessian entries that one batch of experts may hold.
BATCH_ELEMENTS = 1 << 27


def fit_independently(
    layer: ObservedLayer, formats: dict[str, Format], methods: Methods
) -> dict[str, QuantizedWeight]:
    fitted: dict[str, QuantizedWeight] = {}
    for format, leaders, groups in _alike(layer, formats):
        method = methods(format)
        inputs = [_folded_inputs(layer, leader) for leader in leaders]
        # Engines keep one input scale for all of a layer's experts.
        amax = torch.stack([one.amax.max() for one in inputs]).max()
        rows, columns = sum(one.rows for one in groups[0]), groups[0][0].columns
        size = max(1, BATCH_ELEMENTS // (columns * (rows + columns)))
        for first in range(0, len(groups), size):
            batch = slice(first, first + size)
            weight = torch.stack([layer.weight(group) for group in groups[batch]])
            hessian = (
                torch.stack([_hessian(one, method) for one in inputs[batch]])
                if method.compensate
                else None
            )
            fitted |= fit(groups[batch], weight, hessian, amax, format, method)
    return fitted


def _alike(
    layer: ObservedLayer, formats: dict[str, Format]
) -> Iterator[tuple[Format, list[Linear], list[list[Linear]]]]:
    """Groups with one input and format, together with the same groups in the other experts."""
    found: dict[tuple[Format, str], list[tuple[Linear, list[Linear]]]] = defaultdict(list)
    for group in layer.groups():
        leader = group[0]
        for format, members in split_by_format(group, formats).items():
            kind = leader.name if leader.expert is None else leader.role
            found[format, kind].append((leader, members))
    for (format, _), pairs in found.items():
        yield format, [leader for leader, _ in pairs], [members for _, members in pairs]


def split_by_format(group: list[Linear], formats: dict[str, Format]) -> dict[Format, list[Linear]]:
    split: dict[Format, list[Linear]] = defaultdict(list)
    for linear in group:
        if linear.name in formats:
            split[formats[linear.name]].append(linear)
    return split


def _folded_inputs(layer: ObservedLayer, leader: Linear) -> Inputs:
    return layer.inputs(leader).transformed(
        lambda x: rotate(layer.fold_input(leader, x), layer.rotation)
    )


def _hessian(inputs: Inputs, method: Method) -> Tensor:
    if inputs.hessian is None:
        return torch.eye(len(inputs.amax), device=inputs.amax.device)
    return damped(inputs.hessian, method.damping * len(inputs.hessian) / inputs.tokens)
