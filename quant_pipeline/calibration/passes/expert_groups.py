"""Fit routed experts a group at a time, each on the rank that owns it, from all of its tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from quant_pipeline.calibration.methods import Method, Methods
from quant_pipeline.calibration.passes.observed import ObservedLayer
from quant_pipeline.calibration.passes.observer import row_weights, weighted
from quant_pipeline.calibration.solvers.fitting import SOLVER_COPIES, fit
from quant_pipeline.calibration.solvers.gptq import accumulate_hessian, damped, symmetric_
from quant_pipeline.calibration.solvers.two_sided import OutputFisher
from quant_pipeline.formats import Format
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.experts import FIRST, SECOND, FusedLinears
from quant_pipeline.runtime.dispatch import Group
from quant_pipeline.runtime.experts import Routed, product, second_inputs
from quant_pipeline.runtime.layer import Layer
from quant_pipeline.runtime.memory import how_many
from quant_pipeline.runtime.ranks import Ranks, acting_as, ranks

# The limit on weight and Hessian entries in one group of experts. Groups save kernel launches.
MAX_GROUP_ON_CPU, MAX_GROUP_ON_GPU = 1 << 23, 1 << 30

Fitted = dict[str, QuantizedWeight]


class Target(NamedTuple):
    """How the first or the second product of a layer's experts is to be quantized."""

    # The linear layers of that product in each expert, and the names of all that are to be fitted.
    products: list[FusedLinears]
    names: set[str]
    format: Format
    method: Method
    # The input's amax. Engines keep one input scale for all of a layer's experts.
    peak: Tensor

    @property
    def settings(self) -> tuple[Format, Method, Tensor]:
        return self.format, self.method, self.peak

    def fused(self, group: Group) -> list[FusedLinears]:
        return [self.products[expert] for expert in group.experts]


def target_for(
    observed: ObservedLayer, which: int, formats: dict[str, Format], methods: Methods
) -> Target | None:
    experts = observed.original.routed
    products = experts.products[which][: experts.count]
    if not (names := {linear.name for fused in products for linear in fused} & formats.keys()):
        return None
    (format,) = {formats[name] for name in names}
    return Target(products, names, format, methods(format), observed.peaks[products[0][0].role])


def group_size(layer: Layer) -> int:
    """Return how many experts the solver takes at once. It is the same on every rank."""
    entries = max(
        fused[0].columns * (fused[0].columns + sum(linear.rows for linear in fused))
        for fused, *_ in layer.routed.products
    )
    limit = MAX_GROUP_ON_CPU if layer.device.type == "cpu" else MAX_GROUP_ON_GPU
    size = how_many(4 * SOLVER_COPIES * entries, max(1, limit // entries), layer.device)
    return min(ranks().gather(size))


def fit_group(
    group: Group,
    target: Target,
    weight: Tensor,
    hessian: Tensor | None,
    fisher: OutputFisher | None = None,
) -> Fitted:
    linears = [list(fused) for fused in target.fused(group)]
    with acting_as(Ranks()):
        fitted = fit(linears, weight, hessian, target.peak, target.format, target.method, fisher)
    # The codes of the others are reused from a pre-quantized source.
    return {name: codes for name, codes in fitted.items() if name in target.names}


def fit_experts_independently(
    observed: ObservedLayer,
    routed: Routed,
    plans: list[dict[str, Format]],
    methods: Methods,
    method: Method,
) -> list[Fitted]:
    """Fit this rank's experts to their inputs in the original model, once for each of `plans`."""
    fitted = [Fitted() for _ in plans]
    targets = [
        (codes, which, target)
        for codes, formats in zip(fitted, plans, strict=True)
        for which in (FIRST, SECOND)
        if (target := target_for(observed, which, formats, methods))
    ]
    compensates = any(target.method.compensate for *_, target in targets)
    for group in routed.dispatch.groups(group_size(observed.original), *fitted):
        hessians = _hessians(observed.original, routed, group, method) if compensates else []
        for codes, which, target in targets if group.experts else ():
            fused, hessian = target.fused(group), None
            if target.method.compensate:
                fold = observed.input_map([linears[0] for linears in fused])
                counts = torch.tensor(group.tokens, device=target.peak.device).clamp(min=1)
                share = target.method.damping * fused[0][0].columns / counts
                hessian = damped(fold(fold(hessians[which]).mT), share)
            codes |= fit_group(group, target, observed.expert_weights(fused), hessian)
        del hessians  # Free them before the next group's are allocated.
    return fitted


def _hessians(layer: Layer, routed: Routed, group: Group, method: Method) -> list[Tensor]:
    widths = (fused[0].columns for fused, *_ in layer.routed.products)
    uppers = [torch.zeros(len(group.experts), n, n, device=layer.device) for n in widths]
    first = product(layer, group, FIRST) if any(group.tokens) else None
    for rows in group.steps():
        x = rows.of_tokens(routed.x)
        if not (first and rows.length):
            continue
        for upper, inputs in zip(uppers, (x, second_inputs(layer, rows, first(x))), strict=True):
            weights = row_weights(inputs).view(-1, 1) if method.weigh_tokens else None
            accumulate_hessian(upper, weighted(inputs, weights).view(inputs.shape))
    return [symmetric_(upper) for upper in uppers]
