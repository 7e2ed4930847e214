"""Fitting each linear by itself, to the inputs that it gets in the original model."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from quant_pipeline.calibration.methods import Method, Methods
from quant_pipeline.calibration.passes.fitting import SOLVER_COPIES, fit
from quant_pipeline.calibration.passes.observed import ObservedLayer
from quant_pipeline.calibration.solvers.gptq import damped
from quant_pipeline.formats import Format
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.inventory import Linear
from quant_pipeline.runtime.memory import how_many
from quant_pipeline.runtime.ranks import Ranks, acting_as, ranks

# The most weights and Hessian entries in one batch of experts. Batches save a GPU's launches.
MOST_ON_CPU, MOST_ON_GPU = 1 << 22, 1 << 30

# Linears that are fitted as one matrix, after the first of all that share their input.
Matrix = tuple[Linear, list[Linear]]
# A matrix's float32 weights, and its damped Hessian.
Prepare = Callable[[Matrix], tuple[Tensor, Tensor | None]]


def fit_independently(
    layer: ObservedLayer,
    formats: dict[str, Format],
    hessians: dict[str, Tensor],
    input_amax: dict[str, Tensor],
    methods: Methods,
) -> dict[str, QuantizedWeight]:
    """`hessians` are by leader, and `input_amax` by its role."""
    fitted: dict[str, QuantizedWeight] = {}
    for format, alike in alike_matrices(layer, formats):
        prepare = partial(_prepare, layer, hessians, methods(format))
        fitted |= fit_alike(alike, prepare, input_amax[alike[0][0].role], format, methods(format))
    return fitted


def fit_alike(
    alike: list[Matrix], prepare: Prepare, amax: Tensor, format: Format, method: Method
) -> dict[str, QuantizedWeight]:
    """The ranks share out several matrices, or the rows of a single one."""
    if len(alike) == 1:
        return _fit_in_batches(alike, prepare, amax, format, method)
    own = alike[ranks().share(len(alike))]
    with acting_as(Ranks()):
        weights = _fit_in_batches(own, prepare, amax, format, method)
    # A format is compared by identity, which doesn't survive the trip.
    return {
        name: replace(one, format=format)
        for some in ranks().gather(weights)
        for name, one in some.items()
    }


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


def alike_matrices(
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
    alike: list[Matrix], prepare: Prepare, amax: Tensor, format: Format, method: Method
) -> dict[str, QuantizedWeight]:
    if not alike:
        return {}
    (leader, members), device = alike[0], amax.device
    entries = leader.columns * (leader.columns + sum(one.rows for one in members))
    most = max(1, (MOST_ON_CPU if device.type == "cpu" else MOST_ON_GPU) // entries)
    size = how_many(4 * SOLVER_COPIES * entries, most, device)

    def fit_batch(batch: list[Matrix]) -> dict[str, QuantizedWeight]:
        weights, hessians = zip(*map(prepare, batch), strict=True)
        weight, hessian = torch.stack(weights), torch.stack(hessians) if method.compensate else None
        del weights, hessians
        return fit([members for _, members in batch], weight, hessian, amax, format, method)

    fitted: dict[str, QuantizedWeight] = {}
    for first in range(0, len(alike), size):
        fitted |= fit_batch(alike[first : first + size])
    return fitted


def _prepare(
    layer: ObservedLayer, hessians: dict[str, Tensor], method: Method, matrix: Matrix
) -> tuple[Tensor, Tensor | None]:
    leader, weight = matrix[0], layer.weight(matrix[1])
    if not method.compensate:
        return weight, None
    if not (tokens := layer.inputs[leader.name].tokens):
        return weight, torch.eye(leader.columns, device=weight.device)
    folded = layer.fold_input(leader, layer.fold_input(leader, hessians[leader.name]).T)
    return weight, damped(folded, method.damping * leader.columns / tokens)
