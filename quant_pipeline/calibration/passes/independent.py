"""Fit each linear layer outside the routed experts to the inputs that it gets in the original."""

from collections import defaultdict

import torch
from torch import Tensor

from quant_pipeline.calibration.methods import Method, Methods
from quant_pipeline.calibration.passes.observed import ObservedLayer
from quant_pipeline.calibration.solvers.fitting import fit
from quant_pipeline.calibration.solvers.gptq import damped
from quant_pipeline.formats import Format
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.inventory import Linear


def fit_independently(
    layer: ObservedLayer, formats: dict[str, Format], hessians: dict[str, Tensor], methods: Methods
) -> dict[str, QuantizedWeight]:
    """Fit the linear layers in `formats`. `hessians` is by leader."""
    fitted: dict[str, QuantizedWeight] = {}
    for leader, *others in layer.groups:
        for format, members in split_by_format([leader, *others], formats).items():
            method, amax = methods(format), layer.peaks[leader.role]
            hessian = _damped(layer, leader, hessians, method)[None] if method.compensate else None
            fitted |= fit([members], layer.weight(members)[None], hessian, amax, format, method)
            del hessian  # Free it before the next is made.
    return fitted


def split_by_format(group: list[Linear], formats: dict[str, Format]) -> dict[Format, list[Linear]]:
    split: dict[Format, list[Linear]] = defaultdict(list)
    for linear in group:
        if linear.name in formats:
            split[formats[linear.name]].append(linear)
    return split


def _damped(
    layer: ObservedLayer, leader: Linear, hessians: dict[str, Tensor], method: Method
) -> Tensor:
    if not (tokens := layer.inputs[leader.name].tokens):
        return torch.eye(leader.columns, device=layer.original.device)
    folded = layer.fold_input(leader, layer.fold_input(leader, hessians[leader.name]).T)
    return damped(folded.contiguous(), method.damping * leader.columns / tokens)
