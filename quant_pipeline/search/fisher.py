"""Estimate the KL that each linear layer adds in each format, one decoder layer at a time.

Let `g` be the gradient from `runtime/gradients.py` at a linear layer's output, and `e` the
quantization error there. Then `(g . e)^2 / 2` estimates the added KL, so one backward pass serves
every layer and format. The errors are the real ones: they come from the calibrated codes, with
activations quantized as the engine quantizes them.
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
from quant_pipeline.runtime.arithmetic import call_natively
from quant_pipeline.runtime.dispatch import Rows
from quant_pipeline.runtime.driver import each_layer, run_layers
from quant_pipeline.runtime.experts import Product
from quant_pipeline.runtime.gradients import earlier_gradients, last_gradients
from quant_pipeline.runtime.layer import (
    FusedLinears,
    HiddenStates,
    Layer,
    LayerHook,
    Overlay,
    Transform,
)
from quant_pipeline.runtime.ranks import ranks
from quant_pipeline.runtime.streaming import StreamedModel

# Every layer's input is kept for the backward pass, so this limit bounds memory and disk use.
MAX_TOKENS = 16384


@dataclass(frozen=True)
class Sensitivity:
    # The scored model's cross-entropy, or None if the model returned no loss.
    loss: float | None
    # The added KL, by format and then by linear layer. A missing layer adds none.
    damage: dict[str, dict[str, float]]


def streamed_sensitivity(model: StreamedModel, codes: Codes, tokens: Tensor) -> Sensitivity:
    tokens = tokens[: max(1, MAX_TOKENS // tokens.shape[1])]
    formats = [name for name in (codes.spec.format, codes.spec.wider) if name and name != SOURCE]
    unquantized = codes.with_plan(dict.fromkeys(codes.plan, SOURCE))
    uniform = {format: _uniform(codes, format) for format in formats}

    def folded(index: int) -> Overlay:
        """Return the layer with its folds applied but unquantized, so that gradients can flow."""
        return replace(unquantized.overlay(index, head=False), cache_scales={})

    rank_tokens = tokens[ranks().share(len(tokens))]
    inputs = [
        model.embed(rank_tokens),
        *run_layers(model, rank_tokens, folded, "Running the folded model"),
    ]
    losses, gradients = last_gradients(model, inputs.pop())
    damage: dict[str, dict[str, float]] = {format: defaultdict(float) for format in formats}
    for layer in each_layer(model, "Scoring the layers", folded, slice(None, None, -1)):
        candidates = {f: uniform[f].overlay(layer.index, head=False) for f in formats}
        gradients, squares = score_layer(layer, candidates, inputs.pop(), gradients)
        for rank_squares in ranks().gather(squares):
            for (format, name), total in rank_squares.items():
                damage[format][name] += total / (2 * tokens.numel())
    loss = statistics.fmean(loss for rank_losses in ranks().gather(losses) for loss in rank_losses)
    return Sensitivity(loss, {format: dict(by_linear) for format, by_linear in damage.items()})


def score_layer(
    layer: Layer, candidates: dict[str, Overlay], inputs: HiddenStates, gradients: list[Tensor]
) -> tuple[list[Tensor], dict[tuple[str, str], float]]:
    """Return the gradients at the layer's input, and sum((g . e)^2) by format and linear layer."""
    hook = _ErrorHook(layer, candidates)
    earlier = earlier_gradients(layer, inputs, gradients, hook)
    squares = defaultdict(float, {key: float(total) for key, total in hook.squares.items()})
    for format, names, totals in hook.expert_squares:
        for name, total in zip(names, totals.tolist(), strict=True):
            squares[format, name] += total
    return earlier, dict(squares)


def _uniform(codes: Codes, format: str) -> Codes:
    return codes.with_plan(codes.spec.plan(format))


class _ErrorHook(LayerHook):
    """Sums (g . e)^2 over the tokens, for each format and linear layer."""

    def __init__(self, layer: Layer, candidates: dict[str, Overlay]) -> None:
        self.candidates = {
            format: layer.with_overlay(overlay) for format, overlay in candidates.items()
        }
        # For each step of a group of experts: the format, their names and their sums.
        self.expert_squares: list[tuple[str, list[str], Tensor]] = []
        self.squares: dict[tuple[str, str], Tensor | float] = defaultdict(float)
        # The query, key and value projections share one quantized input, so cache it.
        self.transformed = lru_cache(len(candidates))(lambda transform, x: transform(x))

    def linear(self, fused: FusedLinears, x: Tensor, multiply: Transform) -> Tensor:
        y = multiply(x)
        if not y.requires_grad:  # It only feeds a selection, as in sparse attention.
            return y
        with torch.no_grad():
            exact = y - multiply(x.new_zeros(1, x.shape[-1]))[0]  # without the bias
            errors = {
                format: self._product(layer, fused, x) - exact
                for format, layer in self.candidates.items()
            }
        # `self.transformed` holds the autograd graph, so a hook that captured `self` would form a
        # cycle that the garbage collector can't see, and every layer would stay in memory.
        squares = self.squares

        def weigh(gradient: Tensor) -> None:
            for format, error in errors.items():
                effects = (gradient.float() * error).sum(-1)
                squares[format, fused[0].name] += effects.square().sum()

        y.register_hook(weigh)
        return y

    def group(self, product: Product, rows: Rows, x: Tensor) -> Tensor:
        y, squares = product(x), self.expert_squares
        names = [linears[0].name for linears in product.fused]
        with torch.no_grad():
            exact = y if product.bias is None else y - product.bias[:, None]
            errors = {
                format: Product(
                    product.fused,
                    layer.stacked(product.fused),
                    None,
                    [layer.overlay.inputs.get(name) for name in names],
                )(x)
                - exact
                for format, layer in self.candidates.items()
            }

        def weigh(gradient: Tensor) -> None:
            for format, error in errors.items():
                squares.append((format, names, (gradient.float() * error).sum(-1).square().sum(1)))

        y.register_hook(weigh)
        return y

    def _product(self, layer: Layer, fused: FusedLinears, x: Tensor) -> Tensor:
        if transform := layer.overlay.inputs.get(fused[0].name):
            x = self.transformed(transform, x)
        weight = torch.cat([layer.tensor(linear.weight) for linear in fused])
        return call_natively(F.linear, x, weight)
