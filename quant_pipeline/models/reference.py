"""The original model's pass over some text, which every plan and checkpoint is measured against."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from quant_pipeline.models.driver import run_layers
from quant_pipeline.models.evaluation import Quality, measure_tokens, summarize
from quant_pipeline.models.layer import Batch, HiddenStates, Overlays
from quant_pipeline.models.streaming import StreamedModel

FILE = "original.safetensors"
TRACED_TOKENS = 256


@dataclass(frozen=True)
class Reference:
    """Keeps hidden states. Logits exist for one sequence at a time."""

    model: StreamedModel
    tokens: Tensor
    # [sequence, token, hidden], after the last layer.
    last: Tensor
    # [layer, token, hidden], for a few tokens after every layer. Only `follow` needs it.
    trace: Tensor | None = None

    @classmethod
    def run(cls, model: StreamedModel, tokens: Tensor) -> Self:
        trace = []
        for states in run_layers(model, tokens, title="Running the original"):
            trace.append(_traced_tokens(states))
        return cls(model, tokens, torch.cat([b.hidden.cpu() for b in states]), torch.stack(trace))

    @classmethod
    def load(cls, model: StreamedModel, tokens: Tensor, folder: Path) -> Self:
        return cls(model, tokens, **load_file(folder / FILE))

    def save(self, folder: Path) -> None:
        assert self.trace is not None
        save_file({"last": self.last, "trace": self.trace}, folder / FILE)

    def follow(self, overlays: Overlays) -> tuple[HiddenStates, list[float]]:
        """Run a plan: its last hidden states, and their relative error after each layer."""
        assert self.trace is not None
        errors = []
        layers = run_layers(self.model, self.tokens, overlays)
        for want, states in zip(self.trace.float(), layers, strict=True):
            # Token by token, or else the huge activations of a few attention sinks would decide it.
            gaps = (_traced_tokens(states) - want).norm(dim=-1)
            errors.append((gaps / want.norm(dim=-1).clamp(min=1e-12)).mean().item())
        return states, errors

    def beside(self, *others: HiddenStates) -> Iterator[tuple[Tensor, ...]]:
        """Each sequence's tokens, then its log probabilities by the original and by the others."""
        original = HiddenStates([Batch(self.tokens, self.last, [])])
        return zip(
            self.tokens, *map(self.model.log_probabilities, (original, *others)), strict=True
        )

    @torch.no_grad()
    def qualities(self, *others: HiddenStates) -> list[Quality]:
        """In one pass, since the output head is the costly part."""
        measured = [
            [measure_tokens(want, have, self.model.labels(ids)) for have in rest]
            for ids, want, *rest in self.beside(*others)
        ]
        return [summarize(list(column)) for column in zip(*measured, strict=True)]


def _traced_tokens(states: HiddenStates) -> Tensor:
    """Evenly spaced in the first sequence, which no batch size moves."""
    first = states.batches[0].hidden[0]
    return first[:: max(1, len(first) // TRACED_TOKENS)].to("cpu", copy=True)
