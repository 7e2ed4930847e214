"""Compute gradients whose covariance is the whole model's Fisher matrix, one layer at a time.

To second order, an error `e` anywhere in the model adds `e' F e / 2` to the KL, where `F` is the
Fisher matrix there. A random vector whose covariance is the Fisher matrix of the logits, sent back
through the model, arrives as a gradient with covariance `F`. No label is needed.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from quant_pipeline.devices.copies import to_device
from quant_pipeline.devices.determinism import deterministic
from quant_pipeline.runtime.experts import (
    Supplied,
    backpropagate_experts,
    for_each_token,
    run_experts,
    token_spans,
)
from quant_pipeline.runtime.layer import Batch, HiddenStates, Layer, LayerHook
from quant_pipeline.runtime.memory import keep
from quant_pipeline.runtime.ranks import ranks
from quant_pipeline.runtime.streaming import StreamedModel


def last_gradients(model: StreamedModel, states: HiddenStates) -> tuple[list[float], list[Tensor]]:
    """Return each sequence's loss, and each batch's gradient at the last layer's output."""
    generator = torch.Generator(model.device).manual_seed(ranks().index)
    losses, gradients = [], []
    for batch in states:
        rows: list[Tensor] = []
        for ids, hidden in zip(batch.tokens, batch.hidden, strict=True):
            hidden = to_device(hidden, model.device).detach().requires_grad_()
            with torch.enable_grad():
                logits = model.logits(ids[None], hidden[None])
            values = logits.detach()[0].float()
            targets = model.labels(ids)[1:].to(model.device)
            losses.append(F.cross_entropy(values[:-1], targets, ignore_index=-1).item())
            direction = fisher_direction(values.softmax(-1), generator)
            direction[:-1][targets < 0] = 0
            rows += torch.autograd.grad(logits, hidden, direction[None].to(logits.dtype))
        gradients.append(keep(torch.stack(rows)))
    return losses, gradients


def fisher_direction(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """Draw rows with covariance diag(p) - p p', like a sampled label's gradient but less noisy."""
    signs = torch.empty_like(probabilities).bernoulli_(generator=generator).mul_(2).sub_(1)
    spread = signs.mul_(probabilities.sqrt())
    return spread.sub_(probabilities * spread.sum(-1, keepdim=True))


def earlier_gradients(
    layer: Layer, inputs: HiddenStates, gradients: list[Tensor], hook: LayerHook
) -> list[Tensor]:
    """Backpropagate each batch's gradient from the layer's output to its input."""
    earlier, inputs = list(gradients), through_experts(layer, inputs, gradients, hook)
    for index, batch in enumerate(inputs):
        earlier[index] = keep(backward(layer, batch, gradients[index], hook))
    return earlier


def through_experts(
    layer: Layer,
    inputs: HiddenStates,
    gradients: list[Tensor],
    hook: LayerHook,
    observe: Callable[[Tensor], None] = lambda gradient: None,
) -> HiddenStates:
    """Run the routed experts forward and backward, and supply each batch with the results.

    All ranks must call this together, before `backward` takes their batches. `observe` gets each
    batch's gradient at the experts' output.
    """
    if not layer.experts:
        return inputs
    routed = layer.route(inputs)
    output = run_experts(layer, routed, LayerHook())
    at_output, spans = for_each_token(layer, inputs), token_spans(layer, inputs)
    for index, batch in enumerate(layer.supply(inputs, output)):
        leaf = to_device(output[spans[index]], layer.device).detach().requires_grad_()
        batch = replace(batch, supplied=Supplied(leaf))
        observe(gradient := _gradient_at(leaf, layer, batch, gradients[index], LayerHook()))
        at_output[spans[index]] = gradient
    return layer.supply(inputs, output, backpropagate_experts(layer, routed, at_output, hook))


def backward(layer: Layer, batch: Batch, gradient: Tensor, hook: LayerHook) -> Tensor:
    hidden = to_device(batch.hidden, layer.device).detach().requires_grad_()
    return _gradient_at(hidden, layer, replace(batch, hidden=hidden), gradient, hook)


@torch.enable_grad()
def _gradient_at(
    leaf: Tensor, layer: Layer, batch: Batch, gradient: Tensor, hook: LayerHook
) -> Tensor:
    with deterministic(layer.device):
        output = layer.call(batch, hook)
        return torch.autograd.grad(output, leaf, to_device(gradient, layer.device))[0]
