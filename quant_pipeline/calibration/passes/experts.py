"""Fit routed experts to the inputs and the routing that they get in the quantized model.

1. All experts read the same hidden states, so one regression over all tokens finds the linear map
   that best restores the original's states. It is merged into each expert's first matrix (gate and
   up).
2. That matrix's Hessian comes from the tokens routed to the expert. If there are fewer tokens than
   columns, the Hessian of all tokens makes up the difference.
3. Each expert's second matrix (down) is regressed onto the original expert's output under the same
   routing, and corrects its share of the residual stream's drift.

A token has more weight in an expert's fit if the router gives that expert more weight. `max`
also weights tokens by the whole model's loss, and compensates for errors across rows.

One pass over the batches does step 1, and keeps what the experts are given. Steps 2 and 3 then take
one group of experts at a time with all of its tokens, so no other expert's Hessian is in memory.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from quant_pipeline.calibration.codes import LayerCodes
from quant_pipeline.calibration.methods import Method, Methods
from quant_pipeline.calibration.passes.both_models import BothModels
from quant_pipeline.calibration.passes.expert_fisher import first_fishers, second_fisher
from quant_pipeline.calibration.passes.expert_groups import (
    Fitted,
    Target,
    fit_group,
    group_size,
    target_for,
)
from quant_pipeline.calibration.passes.observed import ObservedLayer
from quant_pipeline.calibration.passes.observer import row_weights, token_weights, weighted
from quant_pipeline.calibration.passes.partial_forward import ROUTING
from quant_pipeline.calibration.passes.regression import Regression
from quant_pipeline.calibration.solvers.gptq import accumulate_hessian, damped, symmetric_
from quant_pipeline.calibration.solvers.two_sided import OutputFisher
from quant_pipeline.formats import Format
from quant_pipeline.formats.rounding import input_transform, static_input_scale
from quant_pipeline.models.experts import FIRST, SECOND
from quant_pipeline.runtime.arithmetic import linear
from quant_pipeline.runtime.dispatch import Group
from quant_pipeline.runtime.experts import (
    Routed,
    Routing,
    collect_routing,
    for_each_token,
    product,
    second_inputs,
    token_spans,
)
from quant_pipeline.runtime.layer import Layer
from quant_pipeline.runtime.ranks import Ranks, acting_as

# An expert's inner activations are sparser than a dense MLP's, so their Hessian is noisier.
MORE_DAMPING, SECOND_RIDGE = 8.0, 16.0


class _Tokens(NamedTuple):
    """What the experts are given in both models, for all of this rank's tokens."""

    routed: Routed
    x_ref: Tensor
    # What the experts would have to add to restore the original's residual stream, if they can.
    gap: Tensor | None
    # [token, 1]: the caps on outliers, by the experts' input and by the residual stream.
    input_weights: Tensor
    residual_weights: Tensor
    # [token, slot]: the token's weight in the expert's fit, and the expert's part of the gap.
    shares: Tensor
    portions: Tensor


class _Pool(NamedTuple):
    # The restoring map less the identity, transposed. It is small, so bfloat16 is precise enough.
    correction: Tensor
    # The mean Hessian of a token.
    hessian: Tensor


def fit_experts(
    both: BothModels, formats: dict[str, Format], methods: Methods, fisher: OutputFisher | None
) -> Routed:
    """Fit this rank's experts, and return the routing of the quantized model.

    `fisher` is the Fisher matrix at the experts' output, if the method measures it.
    """
    observed, fitted = both.observed, Fitted()
    first, second = (target_for(observed, which, formats, methods) for which in (FIRST, SECOND))
    tokens, pool = _collect(both, first)
    if fisher and any(target.method.saliency for target in (first, second) if target):
        # Only the first batches have gradients.
        spans = token_spans(both.layer, both.quantized)
        for span, saliency in zip(spans, fisher.saliency, strict=False):
            tokens.shares[span] *= saliency
    at_output = second_fisher(fisher) if fisher else None
    for group in tokens.routed.dispatch.groups(group_size(both.layer), fitted):
        codes = Fitted()
        if first and pool:
            codes |= _fit_first(observed, group, tokens, pool, first, at_output)
        if second:
            overlay = LayerCodes(codes).overlay(observed.rotation, both.layer.device)
            codes |= _fit_second(
                observed, both.layer.with_overlay(overlay), group, tokens, second, at_output
            )
        fitted |= codes
    both.adopt(fitted)
    return tokens.routed


def _collect(both: BothModels, first: Target | None) -> tuple[_Tokens, _Pool | None]:
    observed, layer, wiring, states = (
        both.observed,
        both.layer,
        both.observed.wiring,
        both.quantized,
    )
    writers = [name for name in wiring.writers if name not in wiring.after_experts]
    x_ref, spans = for_each_token(layer, states), token_spans(layer, states)
    gap = for_each_token(layer, states) if wiring.experts_gain else None
    input_weights, residual_weights = torch.empty(2, len(x_ref), 1, device=layer.device)
    regression = quantize_inputs = None
    if first:
        leader, format = layer.routed.products[FIRST][0][0], first.format
        identity = torch.eye(leader.columns, device=layer.device)
        regression = Regression(observed, [leader], identity, False, *first.settings)
        scale = static_input_scale(first.peak, format.calibrated_inputs)
        quantize_inputs = input_transform(format.inputs, scale, observed.rotation)

    def routing_of(index: int) -> Routing:
        x, *_, residual = both.in_original(index, ROUTING[:1], writers)
        values = both.in_quantized(index, ROUTING, writers)
        routing, span = Routing(*values[:3]), spans[index]
        x_ref[span], input_weights[span] = x, token_weights(routing.x)
        residual_weights[span] = token_weights(residual.reshape(len(x), -1))
        if gap is not None:
            gap[span] = ((residual - values[-1]).flatten(0, 1) / wiring.experts_gain).to(gap.dtype)
        if not (regression and quantize_inputs):
            return routing
        regression.add(x, routing.x, token_weights(x), None)
        return routing._replace(x=quantize_inputs(routing.x))

    routed = collect_routing(layer, states, routing_of)._replace(is_transformed=bool(first))
    # The square root, because a few tokens would dominate at the full weight of the router.
    sizes = routed.weights.abs()
    shares = (sizes / sizes.mean().clamp(min=1e-12)).sqrt()
    # This is the minimum-norm split of the gap among a token's experts.
    portions = routed.weights / sizes.square().sum(1, keepdim=True).clamp(min=1e-12)
    tokens = _Tokens(routed, x_ref, gap, input_weights, residual_weights, shares, portions)
    return tokens, _solved(regression) if regression else None


def _solved(regression: Regression) -> _Pool:
    regression.join()
    restoring, hessian = regression.solve()
    restoring.diagonal().sub_(1)
    return _Pool(restoring.T.bfloat16().contiguous(), hessian.div_(max(1, regression.tokens)))


def _fit_first(
    observed: ObservedLayer,
    group: Group,
    tokens: _Tokens,
    pool: _Pool,
    target: Target,
    at_output: OutputFisher | None,
) -> Fitted:
    fisher = None
    if at_output and target.method.two_sided:
        fisher = first_fishers(observed, group, tokens.x_ref, tokens.shares, at_output)
    columns, weights = len(pool.hessian), tokens.shares * tokens.input_weights
    upper = pool.hessian.new_zeros(len(group.experts), columns, columns)
    for rows in group.steps():
        x, importance = rows.of_tokens(tokens.routed.x), rows.of_choices(weights)
        if rows.length:
            accumulate_hessian(upper, weighted(x, importance.view(-1, 1)).view(x.shape))
    if not group.experts:
        return {}
    counts = torch.tensor(group.tokens, dtype=torch.float32, device=upper.device)
    borrowed = (columns - counts).clamp(min=0)
    if min(group.tokens) < columns:
        upper.addcmul_(pool.hessian, borrowed[:, None, None])
    hessian = damped(symmetric_(upper), target.method.damping * columns / (counts + borrowed))
    del upper
    weight = observed.expert_weights(target.fused(group))
    weight += linear(weight.bfloat16().flatten(0, 1), pool.correction).view(weight.shape)
    return fit_group(group, target, weight, hessian, fisher)


def _fit_second(
    observed: ObservedLayer,
    quantized: Layer,
    group: Group,
    tokens: _Tokens,
    target: Target,
    at_output: OutputFisher | None,
) -> Fitted:
    routed, fused, regression = tokens.routed, target.fused(group), None
    damping = MORE_DAMPING * target.method.damping
    method: Method = replace(target.method, damping=damping, ridge=SECOND_RIDGE)
    if fused:
        leaders, weight = [linears[0] for linears in fused], observed.expert_weights(fused)
        regression = Regression(observed, leaders, weight, True, target.format, method, target.peak)
    if any(group.tokens):
        in_original = product(observed.original, group, FIRST)
        in_quantized = product(quantized, group, FIRST, not routed.is_transformed)
    for rows in group.steps():
        x_ref, x_quant = rows.of_tokens(tokens.x_ref), rows.of_tokens(routed.x)
        caps, shares = rows.of_tokens(tokens.residual_weights), rows.of_choices(tokens.shares)
        drift = None
        if tokens.gap is not None:
            drift = rows.of_tokens(tokens.gap).mul_(rows.of_choices(tokens.portions))
        if regression and rows.length:
            x_ref = second_inputs(quantized, rows, in_original(x_ref))
            x_quant = second_inputs(quantized, rows, in_quantized(x_quant))
            regression.add(x_ref, x_quant, torch.minimum(row_weights(x_ref), caps) * shares, drift)
    if not regression:
        return {}
    with acting_as(Ranks()):
        weight, hessian = regression.solve(torch.tensor(group.tokens, device=quantized.device))
    del regression
    return fit_group(group, target, weight, hessian, at_output if method.two_sided else None)
