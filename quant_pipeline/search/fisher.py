"""How much KL each linear layer adds in each format, found one decoder layer at a time.

To second order, an error `e` in a layer's output adds `e' F e / 2` to the KL, where `F` is the
Fisher matrix there. A random vector whose covariance is the Fisher matrix of the logits, sent
back through the model, arrives as a gradient `g` with covariance `F`. So `(g . e)^2 / 2` estimates
the damage, and one backward pass serves every layer and format. The errors are the real ones:
the calibrated codes, times inputs rounded as the engine rounds them.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from quant_pipeline.calibration.codes import Codes
from quant_pipeline.formats import SOURCE
from quant_pipeline.models.arithmetic import call_natively
from quant_pipeline.models.driver import each_layer, run_layers
from quant_pipeline.models.layer import (
    Batch,
    FusedLinears,
    HiddenStates,
    Layer,
    LayerHook,
    Overlay,
    Transform,
)
from quant_pipeline.models.memory import keep
from quant_pipeline.models.streaming import StreamedModel

# Every layer's input waits for the backward pass, so this bounds memory and disk.
MOST_TOKENS = 16384


@dataclass(frozen=True)
class Sensitivity:
    # The scored model's cross-entropy, or None if it gave none.
    loss: float | None
    # By format, then by linear. A linear that is missing adds nothing.
    damage: dict[str, dict[str, float]]


def streamed_sensitivity(model: StreamedModel, codes: Codes, tokens: Tensor) -> Sensitivity:
    tokens = tokens[: max(1, MOST_TOKENS // tokens.shape[1])]
    formats = [
        name for name in (codes.recipe.format, codes.recipe.wider) if name and name != SOURCE
    ]

    def folded(index: int) -> Overlay:
        """Unquantized, in the basis that the codes are in. Rounding would stop gradients."""
        unquantized = codes.with_plan(dict.fromkeys(codes.plan, SOURCE))
        return replace(unquantized.overlay(index), cache_scales={})

    inputs = [model.embed(tokens), *run_layers(model, tokens, folded, "Running the folded model")]
    loss, gradients = _probe(model, inputs.pop())
    damage: dict[str, dict[str, float]] = {format: {} for format in formats}
    for layer in each_layer(model, "Scoring the layers", folded, slice(None, None, -1)):
        hook = _ErrorHook(
            {f: layer.with_overlay(_uniform(codes, f).overlay(layer.index)) for f in formats}
        )
        gradients = [
            _backward(layer, batch, gradient, hook)
            for batch, gradient in zip(inputs.pop(), gradients, strict=True)
        ]
        for (format, name), total in hook.squares.items():
            damage[format][name] = float(total) / (2 * tokens.numel())
    return Sensitivity(loss, damage)


def _uniform(codes: Codes, format: str) -> Codes:
    return codes.with_plan(codes.recipe.plan(format))


def _probe(model: StreamedModel, states: HiddenStates) -> tuple[float, list[Tensor]]:
    """The loss, and for each batch a gradient at the last layer's output."""
    generator = torch.Generator(model.device).manual_seed(0)
    losses, gradients = [], []
    for batch in states:
        rows = []
        for ids, hidden in zip(batch.tokens, batch.hidden, strict=True):
            hidden = hidden.detach().to(model.device).requires_grad_()
            with torch.enable_grad():
                logits = model.logits(ids[None], hidden[None])
            values = logits.detach()[0].float()
            targets = model.labels(ids)[1:].to(model.device)
            losses.append(F.cross_entropy(values[:-1], targets, ignore_index=-1))
            direction = fisher_direction(values.softmax(-1), generator)
            direction[:-1][targets < 0] = 0
            rows += torch.autograd.grad(logits, hidden, direction[None].to(logits.dtype))
        gradients.append(keep(torch.stack(rows)))
    return torch.stack(losses).mean().item(), gradients


def fisher_direction(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """Random rows with covariance diag(p) - p p', like a sampled label's gradient but steadier."""
    signs = torch.empty_like(probabilities).bernoulli_(generator=generator).mul_(2).sub_(1)
    spread = signs.mul_(probabilities.sqrt())
    return spread.sub_(probabilities * spread.sum(-1, keepdim=True))


@torch.enable_grad()
def _backward(layer: Layer, batch: Batch, gradient: Tensor, hook: LayerHook) -> Tensor:
    hidden = batch.hidden.detach().to(layer.device).requires_grad_()
    output = layer.call(replace(batch, hidden=hidden), hook)
    return keep(torch.autograd.grad(output, hidden, gradient.to(layer.device))[0])


class _ErrorHook(LayerHook):
    """Sums (g . e)^2 over the tokens, for each format and linear."""

    def __init__(self, candidates: dict[str, Layer]) -> None:
        self.candidates = candidates
        self.squares: dict[tuple[str, str], Tensor | float] = defaultdict(float)
        # Query, key and value round the same input in the same way.
        self.transformed = lru_cache(len(candidates))(lambda transform, x: transform(x))

    def linear(self, fused: FusedLinears, x: Tensor, multiply: Transform) -> Tensor:
        y = multiply(x)
        with torch.no_grad():
            exact = y - multiply(x.new_zeros(1, x.shape[-1]))[0]  # without the bias
            errors = {
                format: self._product(layer, fused, x) - exact
                for format, layer in self.candidates.items()
            }
        # This object's cache holds the graph, so a hook that held it would close a cycle through
        # autograd, which the garbage collector can't see. Every layer would stay in memory.
        squares = self.squares

        def weigh(gradient: Tensor) -> None:
            for format, error in errors.items():
                effects = (gradient.float() * error).sum(-1)
                squares[format, fused[0].name] += effects.square().sum()

        y.register_hook(weigh)
        return y

    def _product(self, layer: Layer, fused: FusedLinears, x: Tensor) -> Tensor:
        if transform := layer.overlay.inputs.get(fused[0].name):
            x = self.transformed(transform, x)
        weight = torch.cat([layer.tensor(linear.weight) for linear in fused])
        return call_natively(F.linear, x, weight)
