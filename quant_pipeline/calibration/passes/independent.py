"""Fit each linear layer independently, to the inputs that it gets in the original model."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from quant_pipeline.calibration.methods import Method, Methods
from quant_pipeline.calibration.passes.observed import ObservedLayer
from quant_pipeline.calibration.solvers.fitting import SOLVER_COPIES, fit
from quant_pipeline.calibration.solvers.gptq import damped
from quant_pipeline.formats import Format
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.inventory import Linear
from quant_pipeline.runtime.memory import how_many
from quant_pipeline.runtime.ranks import Ranks, acting_as, ranks

# The limit on weight and Hessian entries in one batch of experts. Batching saves kernel launches.
MAX_BATCH_ON_CPU, MAX_BATCH_ON_GPU = 1 << 22, 1 << 30

# An input group's leader, and those members of the group that are fitted as one matrix.
Matrix = tuple[Linear, list[Linear]]
# Returns a matrix's float32 weights and its damped Hessian.
Prepare = Callable[[Matrix], tuple[Tensor, Tensor | None]]


def fit_independently(
    layer: ObservedLayer,
    formats: dict[str, Format],
    hessians: dict[str, Tensor],
    input_amax: dict[str, Tensor],
    methods: Methods,
) -> dict[str, QuantizedWeight]:
    """Fit the linear layers in `formats`. `hessians` is by leader, and `input_amax` by role."""
    fitted: dict[str, QuantizedWeight] = {}
    for format, alike in alike_matrices(layer, formats):
        prepare = partial(_prepare, layer, hessians, methods(format))
        fitted |= fit_alike(alike, prepare, input_amax[alike[0][0].role], format, methods(format))
    return fitted


def fit_alike(
    alike: list[Matrix], prepare: Prepare, amax: Tensor, format: Format, method: Method
) -> dict[str, QuantizedWeight]:
    """Fit equal-shaped matrices. The ranks divide the matrices, or the rows of a single one."""
    if len(alike) == 1:
        return _fit_in_batches(alike, prepare, amax, format, method)
    rank_matrices = alike[ranks().share(len(alike))]
    with acting_as(Ranks()):
        weights = _fit_in_batches(rank_matrices, prepare, amax, format, method)
    # Formats are compared by identity, which pickling between ranks does not preserve.
    return {
        name: replace(weight, format=format)
        for rank_weights in ranks().gather(weights)
        for name, weight in rank_weights.items()
    }


def shared_input_amax(layer: ObservedLayer) -> dict[str, Tensor]:
    """Return the input amax by role, because engines keep one input scale for a layer's experts."""
    peaks = defaultdict(list)
    for leader, *_ in layer.groups:
        peaks[leader.role].append(layer.input_amax(leader))
    return {role: torch.stack(values).max() for role, values in peaks.items()}


def split_by_format(group: list[Linear], formats: dict[str, Format]) -> dict[Format, list[Linear]]:
    split: dict[Format, list[Linear]] = defaultdict(list)
    for linear in group:
        if linear.name in formats:
            split[formats[linear.name]].append(linear)
    return split


def alike_matrices(
    layer: ObservedLayer, formats: dict[str, Format]
) -> Iterator[tuple[Format, list[Matrix]]]:
    """Group the matrices that can be solved as one batch: the same matrix in every expert."""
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
    entries = leader.columns * (leader.columns + sum(linear.rows for linear in members))
    max_size = max(1, (MAX_BATCH_ON_CPU if device.type == "cpu" else MAX_BATCH_ON_GPU) // entries)
    size = how_many(4 * SOLVER_COPIES * entries, max_size, device)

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
