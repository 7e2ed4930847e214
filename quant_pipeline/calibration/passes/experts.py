"""Fitting routed experts to the inputs, and the routing, that the quantized model gives them.

1. All experts read the same tokens' states, so one regression over every token finds the map that
   best restores the original's. It goes into each expert's first matrix.
2. That matrix's Hessian is of the expert's own tokens. If those are fewer than its columns, the
   layer's other tokens make up the number.
3. Each second matrix is regressed onto what the original's expert gives under the same routing,
   and takes its share of the residual stream's drift.

A token counts for more in the experts that the router gives more weight.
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

# An expert's inner channels are sparser than a dense layer's, so a token says less of them.
MORE_DAMPING = 2.0
# A regression holds the weights, two halves of its sums, and the weights in bfloat16.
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
    rounded = input_transform(format.inputs, scale, observed.rotation)

    def add(own: dict[str, tuple[Tensor, Tensor]], chunk: list[Matrix], index: int) -> None:
        routing = Routing(*both.ours(index, ROUTING, None))
        x, shares = weighted(rounded(routing.x), token_weights(routing.x)), _shares(routing)
        for one, _ in chunk:
            places, (upper, tokens) = routing.places(one.expert or 0), own[one.name]
            accumulate_hessian(upper, weighted(x[places[0]], shares[places][:, None]))
            tokens += len(places[0])

    def prepare(own: dict[str, tuple[Tensor, Tensor]], matrix: Matrix) -> tuple[Tensor, Tensor]:
        upper, tokens = own.pop(matrix[0].name)
        borrowed = max(0, leader.columns - tokens.item())
        hessian = symmetric_(upper).add_(pooled, alpha=borrowed)
        damping = method.damping * leader.columns / (borrowed + tokens.item())
        return linear(observed.weight(matrix[1]), restoring.T), damped(hessian, damping)

    fitted: Fitted = {}
    for chunk in _chunks(both, alike, 0):
        own = {one.name: (torch.zeros_like(pooled), pooled.new_zeros(())) for one, _ in chunk}
        for index in both.batches():
            add(own, chunk, index)
        for name in own:
            own[name] = ranks().sum_(own[name][0]), ranks().sum_(own[name][1])
        fitted |= fit_alike(chunk, partial(prepare, own), peak, format, method)
    return fitted


def _add_every_token(both: BothModels, pool: Regression, index: int) -> None:
    (wanted,), (got,) = (side(index, ROUTING[:1], None) for side in (both.original, both.ours))
    pool.add(wanted, got, token_weights(wanted), None)


def _fit_second(
    both: BothModels, alike: list[Matrix], peak: Tensor, format: Format, method: Method
) -> Fitted:
    observed, wiring = both.observed, both.observed.wiring
    method = replace(method, damping=MORE_DAMPING * method.damping)
    writers = [name for name in wiring.writers if name not in wiring.after_experts]

    def add(regressions: dict[str, Regression], index: int) -> None:
        x, *_, residual = both.original(index, ROUTING[:1], writers)
        ours = both.ours(index, ROUTING, writers)
        routing, experts = Routing(*ours[:3]), {one.leader.expert for one in regressions.values()}
        wanted = _second_inputs(
            observed.original, routing._replace(x=x), experts, wiring.expert_roles
        )
        got, shares = (
            _second_inputs(both.layer, routing, experts, wiring.expert_roles),
            _shares(routing),
        )
        quiet, weights = token_weights(residual), routing.weights.float()
        # The least that the experts can each add so that, once weighted, they add all the drift.
        portions = weights / weights.square().sum(1, keepdim=True).clamp(min=1e-12)
        gap = (
            (residual - ours[-1]).flatten(0, 1) / wiring.experts_gain
            if wiring.experts_gain
            else None
        )
        for name in got.keys() & regressions.keys():
            places = routing.places(regressions[name].leader.expert or 0)
            counts = torch.minimum(token_weights(wanted[name]), quiet[places[0]])
            drift = None if gap is None else gap[places[0]] * portions[places][:, None]
            regressions[name].add(wanted[name], got[name], counts * shares[places][:, None], drift)

    def solve(regressions: dict[str, Regression], matrix: Matrix) -> tuple[Tensor, Tensor]:
        return regressions.pop(matrix[0].name).solve()

    fitted: Fitted = {}
    for chunk in _chunks(both, alike, REGRESSION_COPIES):
        regressions = {
            one.name: Regression(observed, one, observed.weight(own), True, format, method, peak)
            for one, own in chunk
        }
        for index in both.batches():
            add(regressions, index)
        for name in regressions:
            regressions[name].join()
        fitted |= fit_alike(chunk, partial(solve, regressions), peak, format, method)
    return fitted


def _shares(routing: Routing) -> Tensor:
    """What to multiply each choice's token by. A few tokens would take over at the full weight."""
    weights = routing.weights.float().abs()
    return (weights / weights.mean().clamp(min=1e-12)).sqrt()


def _chunks(both: BothModels, alike: list[Matrix], copies: int) -> Iterator[list[Matrix]]:
    names = {linear.name for _, members in alike for linear in members}
    for chunk in hessian_chunks(both.layer, both.observed.wiring, names, copies):
        yield [matrix for matrix in alike if matrix[0].name in chunk.leaders]


def _second_inputs(
    layer: Layer, routing: Routing, experts: set[int | None], roles: list[str]
) -> dict[str, Tensor]:
    found = {}

    class FirstProducts(LayerHook):
        def linear(self, fused: FusedLinears, x: Tensor, multiply: Transform) -> Tensor:
            if fused[0].expert in experts:
                if fused[0].role == roles[0]:
                    return multiply(x)
                found[fused[0].name] = x
            return x.new_zeros(len(x), sum(one.rows for one in fused))

    layer.run_experts(routing, FirstProducts())
    return found
