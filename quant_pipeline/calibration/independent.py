"""Fitting each linear by itself, to the inputs that it gets in the original model."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from quant_pipeline.calibration.fitting import SOLVER_COPIES, fit
from quant_pipeline.calibration.gptq import damped
from quant_pipeline.calibration.methods import Method, Methods
from quant_pipeline.calibration.observed import ObservedLayer
from quant_pipeline.formats import Format
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.inventory import Linear
from quant_pipeline.models.memory import how_many
from quant_pipeline.models.ranks import Ranks, acting_as, ranks

# The most weights and Hessian entries in one batch of experts. Batches save a GPU's launches.
MOST_ON_CPU, MOST_ON_GPU = 1 << 22, 1 << 30

# Linears that are fitted as one matrix, after the first of all that share their input.
Matrix = tuple[Linear, list[Linear]]


def fit_independently(
    layer: ObservedLayer,
    formats: dict[str, Format],
    hessians: dict[str, Tensor],
    input_amax: dict[str, Tensor],
    methods: Methods,
) -> dict[str, QuantizedWeight]:
    """`hessians` are by leader, and `input_amax` by its role. The ranks share out the experts."""
    fitted: dict[str, QuantizedWeight] = {}
    for format, alike in _alike(layer, formats):
        setting = (hessians, input_amax[alike[0][0].role], format, methods(format))
        if len(alike) == 1:
            fitted |= _fit_in_batches(layer, alike, *setting)
            continue
        own = alike[ranks().share(len(alike))]
        with acting_as(Ranks()):
            weights = _fit_in_batches(layer, own, *setting)
        for some in ranks().gather(weights):
            # A format is compared by identity, which doesn't survive the trip.
            fitted |= {name: replace(one, format=format) for name, one in some.items()}
    return fitted


def shared_input_amax(layer: ObservedLayer) -> dict[str, Tensor]:
    """By each leader's role: engines keep one input scale for all of a layer's experts."""
    peaks = defaultdict(list)
    for leader, *_ in layer.groups:
        peaks[leader.role].append(layer.input_amax(leader))
    return {role: torch.stack(own).max() for role, own in peaks.items()}


def split_by_format(group: list[Linear], formats: dict[str, Format]) -> dict[Format, list[Linear]]:
    split: dict[Format, list[Linear]] = defaultdict(list)
    for linear in group:
        if linear.name in formats:
            split[formats[linear.name]].append(linear)
    return split


def _alike(
    layer: ObservedLayer, formats: dict[str, Format]
) -> Iterator[tuple[Format, list[Matrix]]]:
    """Linears with one input and format, together with the same ones in the other experts."""
    found: dict[tuple[Format, str], list[Matrix]] = defaultdict(list)
    for group in layer.groups:
        leader = group[0]
        for format, members in split_by_format(group, formats).items():
            kind = leader.name if leader.expert is None else leader.role
            found[format, kind].append((leader, members))
    return ((format, alike) for (format, _), alike in found.items())


def _fit_in_batches(
    layer: ObservedLayer,
    alike: list[Matrix],
    hessians: dict[str, Tensor],
    amax: Tensor,
    format: Format,
    method: Method,
) -> dict[str, QuantizedWeight]:
    if not alike:
        return {}
    (leader, members), device = alike[0], layer.original.device
    entries = leader.columns * (leader.columns + sum(one.rows for one in members))
    most = max(1, (MOST_ON_CPU if device.type == "cpu" else MOST_ON_GPU) // entries)
    size = how_many(4 * SOLVER_COPIES * entries, most, device)

    def fit_batch(batch: list[Matrix]) -> dict[str, QuantizedWeight]:
        weight = torch.stack([layer.weight(members) for _, members in batch])
        hessian = None
        if method.compensate:
            hessian = torch.stack([_hessian(layer, one, hessians, method) for one, _ in batch])
        return fit([members for _, members in batch], weight, hessian, amax, format, method)

    fitted: dict[str, QuantizedWeight] = {}
    for first in range(0, len(alike), size):
        fitted |= fit_batch(alike[first : first + size])
    return fitted


def _hessian(
    layer: ObservedLayer, leader: Linear, hessians: dict[str, Tensor], method: Method
) -> Tensor:
    if not (tokens := layer.inputs[leader.name].tokens):
        return torch.eye(leader.columns, device=layer.original.device)
    folded = layer.fold_input(leader, layer.fold_input(leader, hessians[leader.name]).T)
    return damped(folded, method.damping * leader.columns / tokens)
