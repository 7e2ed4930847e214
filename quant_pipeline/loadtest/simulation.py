"""Simulate a correct engine's log probabilities, and how much arithmetic noise may move them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quant_pipeline.runtime.dispatch import Rows
from quant_pipeline.runtime.driver import each_layer
from quant_pipeline.runtime.experts import Product
from quant_pipeline.runtime.layer import FusedLinears, HiddenStates, LayerHook, Overlays, Transform
from quant_pipeline.runtime.streaming import StreamedModel

# The largest relative size of bfloat16's last bit. Engines serve float32 models in 16 bits too.
LAST_BIT = 2.0**-7


@dataclass(frozen=True)
class Simulated:
    """Simulated values for each token after a sequence's first."""

    log_probabilities: Tensor
    # How far each log probability moves when the last bits of every matmul are perturbed.
    noise: Tensor


class OtherArithmetic(LayerHook):
    """Perturbs each matmul, to mimic an engine that fuses, orders and rounds differently."""

    runs_batches_whole = True

    def __init__(self, device: torch.device) -> None:
        self.generator = torch.Generator(device).manual_seed(0)

    def linear(self, fused: FusedLinears, x: Tensor, multiply: Transform) -> Tensor:
        return self.jittered(multiply(self.jittered(x)))

    def group(self, product: Product, rows: Rows, x: Tensor) -> Tensor:
        return self.jittered(product(self.jittered(x)))

    def jittered(self, x: Tensor) -> Tensor:
        shift = torch.rand(x.shape, generator=self.generator, device=x.device) - 0.5
        return (x * (1 + LAST_BIT * shift)).to(x.dtype)


@torch.no_grad()
def simulate(model: StreamedModel, tokens: Tensor, *variants: Overlays | None) -> list[Simulated]:
    """Simulate several variants of a model in one pass over its files. None means no overlays."""
    start, hook = model.embed(tokens), OtherArithmetic(model.device)
    runs = [(start, start) for _ in variants]
    for layer in each_layer(model, "Simulating the engine"):
        for number, (overlays, (exact, jittered)) in enumerate(zip(variants, runs, strict=True)):
            variant = layer.with_overlay(overlays(layer.index)) if overlays else layer
            runs[number] = variant.run(exact), variant.run(jittered, hook)
            del variant  # Free this copy of the layer before the next is made.
    scored = ([_chosen(model, tokens, states) for states in run] for run in runs)
    return [Simulated(exact, (exact - jittered).abs()) for exact, jittered in scored]


def _chosen(model: StreamedModel, tokens: Tensor, states: HiddenStates) -> Tensor:
    """Return the log probability that the model gives to each actual next token."""
    pairs = zip(tokens, model.log_probabilities(states), strict=True)
    chosen = [rows[:-1].gather(1, ids[1:, None].to(rows.device)) for ids, rows in pairs]
    return torch.cat(chosen).flatten().cpu()
