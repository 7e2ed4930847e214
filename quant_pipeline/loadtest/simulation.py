"""What a correct engine would answer, and how far from that its arithmetic alone may put it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quant_pipeline.runtime.driver import each_layer
from quant_pipeline.runtime.layer import FusedLinears, HiddenStates, LayerHook, Overlays, Transform
from quant_pipeline.runtime.streaming import StreamedModel

# bfloat16's last bit, at most. Engines serve float32 models in 16 bits too.
LAST_BIT = 2.0**-7


@dataclass(frozen=True)
class Simulated:
    """For each token after a sequence's first."""

    log_probabilities: Tensor
    # How far each one moves when the last bits of every product are different.
    noise: Tensor


class OtherArithmetic(LayerHook):
    """Stands for another implementation, which fuses, orders and rounds its steps differently."""

    def __init__(self, device: torch.device) -> None:
        self.generator = torch.Generator(device).manual_seed(0)

    def linear(self, fused: FusedLinears, x: Tensor, multiply: Transform) -> Tensor:
        return self.jittered(multiply(self.jittered(x)))

    def jittered(self, x: Tensor) -> Tensor:
        shift = torch.rand(x.shape, generator=self.generator, device=x.device) - 0.5
        return (x * (1 + LAST_BIT * shift)).to(x.dtype)


@torch.no_grad()
def simulate(model: StreamedModel, tokens: Tensor, *plans: Overlays | None) -> list[Simulated]:
    """All in one pass over the files. None is the model as it is."""
    start, hook = model.embed(tokens), OtherArithmetic(model.device)
    runs = [(start, start) for _ in plans]
    for layer in each_layer(model, "Simulating the engine"):
        for number, (plan, (exact, other)) in enumerate(zip(plans, runs, strict=True)):
            planned = layer.with_overlay(plan(layer.index)) if plan else layer
            runs[number] = planned.run(exact), planned.run(other, hook)
            del planned  # Before the next copy is made.
    scored = ([_chosen(model, tokens, states) for states in run] for run in runs)
    return [Simulated(exact, (exact - other).abs()) for exact, other in scored]


def _chosen(model: StreamedModel, tokens: Tensor, states: HiddenStates) -> Tensor:
    pairs = zip(tokens, model.log_probabilities(states), strict=True)
    chosen = [rows[:-1].gather(1, ids[1:, None].to(rows.device)) for ids, rows in pairs]
    return torch.cat(chosen).flatten().cpu()
