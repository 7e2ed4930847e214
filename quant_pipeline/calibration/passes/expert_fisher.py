"""Estimate the Fisher matrix at the output of each expert's gate and up projections, for `max`.

An expert sees too few tokens with gradients to measure it directly. But an error in one of those
rows reaches the experts' output through only one neuron, scaled by the activation function's slope.
So the matrix is the elementwise product of two that are well estimated:

- what errors in two neurons cost together, which is the down projection applied to the Fisher
  matrix at the output that all experts share, and
- how the two rows' slopes go together on the expert's tokens, which takes no backward pass.
"""

from dataclasses import replace

import torch
from torch import Tensor

from quant_pipeline.calibration.passes.observed import ObservedLayer
from quant_pipeline.calibration.passes.observer import row_weights, weighted
from quant_pipeline.calibration.passes.output_fisher import empty_fisher
from quant_pipeline.calibration.solvers.two_sided import OutputFisher
from quant_pipeline.models.experts import FIRST, SECOND
from quant_pipeline.runtime.arithmetic import wide_product
from quant_pipeline.runtime.dispatch import Group
from quant_pipeline.runtime.experts import product
from quant_pipeline.runtime.layer import Layer

# This product is less noisy than a measured Fisher matrix, so it needs less damping.
DAMPING = 0.5
# Each turn is a loop over all columns, for every group of experts. More turns gain no more.
FIRST_TURNS, SECOND_TURNS = 4, 8


def first_fishers(
    observed: ObservedLayer, group: Group, x: Tensor, shares: Tensor, at_output: OutputFisher
) -> OutputFisher | None:
    """Return a damped Fisher matrix for each of a group's experts, or None if none has a token.

    `x` is the experts' [token, hidden] input, and `shares` has each [token, slot]'s weight. All
    ranks must call this together.
    """
    layer, fisher = observed.original, None
    if any(group.tokens):
        first = product(layer, group, FIRST)
        fisher = empty_fisher([[*fused] for fused in first.fused], group.tokens, layer)
    for rows in group.steps():
        inputs, weights = rows.of_tokens(x), rows.of_choices(shares)
        if fisher and rows.length:
            slopes = rows.without_padding(_slopes(layer, first(inputs)))
            slopes = weighted(slopes, (row_weights(slopes) * weights).view(-1, 1)).view_as(slopes)
            blocks = slopes.mT[:, fisher.rows].flatten(0, 1)
            fisher.blocks += wide_product(blocks, blocks).view_as(fisher.blocks)
    if not fisher:
        return None
    down = product(layer, group, SECOND).weight.float()[:, at_output.rows]
    by_neuron = down.flatten(1, 2).mT @ (at_output.blocks @ down).flatten(1, 2)
    neurons = neuron_of_each_row(layer, fisher.rows.numel())[fisher.rows]
    fisher.blocks *= by_neuron[:, neurons[..., None], neurons[:, None]]
    return replace(fisher.after_folding(observed.output_scales, DAMPING), turns=FIRST_TURNS)


def second_fisher(shared: OutputFisher) -> OutputFisher:
    """Return the damped Fisher matrix of every down projection. No fold rescales their outputs."""
    return replace(shared.after_folding({}), turns=SECOND_TURNS)


@torch.enable_grad()
def _slopes(layer: Layer, outputs: Tensor, by_neuron: Tensor | float = 1.0) -> Tensor:
    """Return the derivative of each row's neuron, times `by_neuron`, by that row's output."""
    outputs = outputs.detach().requires_grad_()
    return torch.autograd.grad((layer.routed.activate(outputs) * by_neuron).sum(), outputs)[0]


def neuron_of_each_row(layer: Layer, rows: int) -> Tensor:
    """Ask the activation function, because some models interleave their gate and up rows."""
    ones = torch.ones(1, rows, device=layer.device)
    numbers = torch.arange(layer.routed.products[SECOND][0][0].columns, device=layer.device)
    return (_slopes(layer, ones, numbers) / _slopes(layer, ones))[0].round().long()
