"""How much KL each linear layer adds in each format, found one decoder layer at a time.

To second order, an error `e` in a layer's output adds `e' F e / 2` to the KL, where `F` is the
Fisher matrix there. A random vector whose covariance is the Fisher matrix of the logits, sent
back through the model, arrives as a gradient `g` with covariance `F`. So `(g . e)^2 / 2` estimates
the damage, and one backward pass serves every layer and format. The errors are the real ones:
the calibrated codes, times inputs rounded as the engine rounds them.
"""

import statistics
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from quant_pipeline.calibration.codes import Codes
from quant_pipeline.formats import SOURCE
from quant_pipeline.models.arithmetic import call_natively
from quant_pipeline.models.copies import to_device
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
from quant_pipeline.models.ranks import ranks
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
        return replace(unquantized.overlay(index, head=False), cache_scales={})

    own = tokens[ranks().share(len(tokens))]
    inputs = [model.embed(own), *run_layers(model, own, folded, "Running the folded model")]
    losses, gradients = _probe(model, inputs.pop())
    damage: dict[str, dict[str, float]] = {format: defaultdict(float) for format in formats}
    for layer in each_layer(model, "Scoring the layers", folded, slice(None, None, -1)):
        candidates = {f: _uniform(codes, f).overlay(layer.index, head=False) for f in formats}
        gradients, squares = score_layer(layer, candidates, inputs.pop(), gradients)
        for some in ranks().gather(squares):
            for (format, name), total in some.items():
                damage[format][name] += total / (2 * tokens.numel())
    loss = statistics.fmean(loss for some in ranks().gather(losses) for loss in some)
    return Sensitivity(loss, {format: dict(one) for format, one in damage.items()})


def score_layer(
    layer: Layer, candidates: dict[str, Overlay], inputs: HiddenStates, gradients: list[Tensor]
) -> tuple[list[Tensor], dict[tuple[str, str], float]]:
    """The gradients at the layer's input, and the sum of (g . e)^2 by format and linear."""
    hook = _ErrorHook(layer, candidates)
    earlier = list(gradients)
    for index, batch in enumerate(inputs):
        earlier[index] = _backward(layer, batch, gradients[index], hook)
    return earlier, {key: float(total) for key, total in hook.squares.items()}


def _uniform(codes: Codes, format: str) -> Codes:
    return codes.with_plan(codes.recipe.plan(format))


def _probe(model: StreamedModel, states: HiddenStates) -> tuple[list[float], list[Tensor]]:
    """Each sequence's loss, and for each batch a gradient at the last layer's output."""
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
    """Random rows with covariance diag(p) - p p', like a sampled label's gradient but steadier."""
    signs = torch.empty_like(probabilities).bernoulli_(generator=generator).mul_(2).sub_(1)
    spread = signs.mul_(probabilities.sqrt())
    return spread.sub_(probabilities * spread.sum(-1, keepdim=True))


@torch.enable_grad()
def _backward(layer: Layer, batch: Batch, gradient: Tensor, hook: LayerHook) -> Tensor:
    hidden = to_device(batch.hidden, layer.device).detach().requires_grad_()
    output = layer.call(replace(batch, hidden=hidden), hook)
    return keep(torch.autograd.grad(output, hidden, to_device(gradient, layer.device))[0])


class _ErrorHook(LayerHook):
    """Sums (g . e)^2 over the tokens, for each format and linear."""

    def __init__(self, layer: Layer, candidates: dict[str, Overlay]) -> None:
        # Copies of the experts would crowd out the backward pass, which has few batches.
        self.candidates = {
            format: replace(layer, overlay=overlay, substitutes=overlay.tensors)
            if any(linear.expert is not None for linear in layer.linears)
            else layer.with_overlay(overlay)
            for format, overlay in candidates.items()
        }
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
