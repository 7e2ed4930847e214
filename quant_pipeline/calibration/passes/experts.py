"""Fit routed experts to the inputs and the routing that they get in the quantized model.

1. All experts read the same hidden states, so one regression over all tokens finds the linear map
   that best restores the original's states. It is merged into each expert's first matrix (gate and
   up).
2. That matrix's Hessian comes from the tokens routed to the expert. If there are fewer tokens than
   columns, the Hessian of all tokens makes up the difference.
3. Each expert's second matrix (down) is regressed onto the original expert's output under the same
   routing, and corrects its share of the residual stream's drift.

A token has more weight in an expert's fit if the router gives that expert more weight.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from quant_pipeline.calibration.methods import Method, Methods
from quant_pipeline.calibration.passes.both_models import BothModels
from quant_pipeline.calibration.passes.chunks import hessian_chunks
from quant_pipeline.calibration.passes.independent import (
    Matrix,
    alike_matrices,
    fit_alike,
    shared_input_amax,
)
from quant_pipeline.calibration.passes.observer import token_weights, weighted
from quant_pipeline.calibration.passes.partial_forward import ROUTING
from quant_pipeline.calibration.passes.regression import Regression
from quant_pipeline.calibration.solvers.gptq import accumulate_hessian, damped, symmetric_
from quant_pipeline.formats import Format
from quant_pipeline.formats.rounding import input_transform, static_input_scale
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.runtime.arithmetic import linear
from quant_pipeline.runtime.layer import FusedLinears, Layer, LayerHook, Routing, Transform
from quant_pipeline.runtime.ranks import ranks

# An expert's inner activations are sparser than a dense MLP's, so their Hessian is noisier.
MORE_DAMPING = 2.0
# A regression holds the weights, two half-sample sums, and a bfloat16 copy of the weights.
REGRESSION_COPIES = 4

Fitted = dict[str, QuantizedWeight]


def fit_experts(both: BothModels, formats: dict[str, Format], methods: Methods) -> None:
    observed = both.observed
    peaks, matrices = shared_input_amax(observed), [*alike_matrices(observed, formats)]
    for role, fit in zip(observed.wiring.expert_roles, (_fit_first, _fit_second), strict=True):
        for format, alike in matrices:
            if alike[0][0].role == role:
                both.adopt(fit(both, alike, peaks[role], format, methods(format)))


def _fit_first(
    both: BothModels, alike: list[Matrix], peak: Tensor, format: Format, method: Method
) -> Fitted:
    observed, leader = both.observed, alike[0][0]
    identity = torch.eye(leader.columns, device=peak.device)
    pool = Regression(observed, leader, identity, False, format, method, peak)
    for index in both.batches():
        _add_every_token(both, pool, index)
    pool.join()
    restoring, pooled = pool.solve()
    pooled /= max(1, pool.tokens)
    del pool
    scale = static_input_scale(peak, format.calibrated_inputs)
    quantize_inputs = input_transform(format.inputs, scale, observed.rotation)

    def add(sums: dict[str, tuple[Tensor, Tensor]], chunk: list[Matrix], index: int) -> None:
        routing = Routing(*both.in_quantized(index, ROUTING, None))
        x, shares = weighted(quantize_inputs(routing.x), token_weights(routing.x)), _shares(routing)
        for first, _ in chunk:
            places, (upper, tokens) = routing.places(first.expert or 0), sums[first.name]
            accumulate_hessian(upper, weighted(x[places[0]], shares[places][:, None]))
            tokens += len(places[0])

    def prepare(sums: dict[str, tuple[Tensor, Tensor]], matrix: Matrix) -> tuple[Tensor, Tensor]:
        upper, tokens = sums.pop(matrix[0].name)
        borrowed = max(0, leader.columns - tokens.item())
        hessian = symmetric_(upper).add_(pooled, alpha=borrowed)
        damping = method.damping * leader.columns / (borrowed + tokens.item())
        return linear(observed.weight(matrix[1]), restoring.T), damped(hessian, damping)

    fitted: Fitted = {}
    for chunk in _chunks(both, alike, 0):
        sums = {first.name: (torch.zeros_like(pooled), pooled.new_zeros(())) for first, _ in chunk}
        for index in both.batches():
            add(sums, chunk, index)
        for name in sums:
            sums[name] = ranks().sum_(sums[name][0]), ranks().sum_(sums[name][1])
        fitted |= fit_alike(chunk, partial(prepare, sums), peak, format, method)
    return fitted


def _add_every_token(both: BothModels, pool: Regression, index: int) -> None:
    (x_ref,) = both.in_original(index, ROUTING[:1], None)
    (x_quant,) = both.in_quantized(index, ROUTING[:1], None)
    pool.add(x_ref, x_quant, token_weights(x_ref), None)


def _fit_second(
    both: BothModels, alike: list[Matrix], peak: Tensor, format: Format, method: Method
) -> Fitted:
    observed, wiring = both.observed, both.observed.wiring
    method = replace(method, damping=MORE_DAMPING * method.damping)
    writers = [name for name in wiring.writers if name not in wiring.after_experts]

    def add(regressions: dict[str, Regression], index: int) -> None:
        x, *_, residual = both.in_original(index, ROUTING[:1], writers)
        values_quant = both.in_quantized(index, ROUTING, writers)
        routing = Routing(*values_quant[:3])
        experts = {regression.leader.expert for regression in regressions.values()}
        x_ref = _second_inputs(
            observed.original, routing._replace(x=x), experts, wiring.expert_roles
        )
        x_quant, shares = (
            _second_inputs(both.layer, routing, experts, wiring.expert_roles),
            _shares(routing),
        )
        residual_weights, weights = token_weights(residual), routing.weights.float()
        # This is the minimum-norm split of the drift among a token's experts, given the router
        # weights.
        portions = weights / weights.square().sum(1, keepdim=True).clamp(min=1e-12)
        gap = (
            (residual - values_quant[-1]).flatten(0, 1) / wiring.experts_gain
            if wiring.experts_gain
            else None
        )
        for name in x_quant.keys() & regressions.keys():
            places = routing.places(regressions[name].leader.expert or 0)
            importance = torch.minimum(token_weights(x_ref[name]), residual_weights[places[0]])
            drift = None if gap is None else gap[places[0]] * portions[places][:, None]
            regressions[name].add(
                x_ref[name], x_quant[name], importance * shares[places][:, None], drift
            )

    def solve(regressions: dict[str, Regression], matrix: Matrix) -> tuple[Tensor, Tensor]:
        return regressions.pop(matrix[0].name).solve()

    fitted: Fitted = {}
    for chunk in _chunks(both, alike, REGRESSION_COPIES):
        regressions = {
            leader.name: Regression(
                observed, leader, observed.weight(members), True, format, method, peak
            )
            for leader, members in chunk
        }
        for index in both.batches():
            add(regressions, index)
        for name in regressions:
            regressions[name].join()
        fitted |= fit_alike(chunk, partial(solve, regressions), peak, format, method)
    return fitted


def _shares(routing: Routing) -> Tensor:
    """Return the weight of each token in each chosen expert's fit.

    It is the square root of the relative router weight, because a few tokens would dominate at the
    full weight.
    """
    weights = routing.weights.float().abs()
    return (weights / weights.mean().clamp(min=1e-12)).sqrt()


def _chunks(both: BothModels, alike: list[Matrix], copies: int) -> Iterator[list[Matrix]]:
    names = {linear.name for _, members in alike for linear in members}
    for chunk in hessian_chunks(both.layer, both.observed.wiring, names, copies):
        yield [matrix for matrix in alike if matrix[0].name in chunk.leaders]


def _second_inputs(
    layer: Layer, routing: Routing, experts: set[int | None], roles: list[str]
) -> dict[str, Tensor]:
    """Return the input of each given expert's second matrix, and skip all other expert matmuls."""
    found = {}

    class FirstProducts(LayerHook):
        def linear(self, fused: FusedLinears, x: Tensor, multiply: Transform) -> Tensor:
            if fused[0].expert in experts:
                if fused[0].role == roles[0]:
                    return multiply(x)
                found[fused[0].name] = x
            return x.new_zeros(len(x), sum(member.rows for member in fused))

    layer.run_experts(routing, FirstProducts())
    return found
