"""The original model's pass over the held-out text, which every format and budget shares."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from quant_pipeline.models.layer import HiddenStates
from quant_pipeline.models.streaming import StreamedModel
from quant_pipeline.progress import track

FILE = "original.safetensors"
TRACED_TOKENS = 256


@dataclass(frozen=True)
class Original:
    # [sequence, token, hidden], after the last layer.
    last: Tensor
    # [layer, token, hidden], for a few tokens after every layer.
    trace: Tensor

    @classmethod
    @torch.no_grad()
    def run(cls, model: StreamedModel, tokens: Tensor) -> "Original":
        states, trace = model.embed(tokens), []
        for index in track(range(model.inventory.layer_count), "Running the original"):
            with model.layer(index) as layer:
                states = layer.run(states)
            trace.append(traced_tokens(states))
        return cls(torch.cat([batch.hidden.cpu() for batch in states]), torch.stack(trace))

    @classmethod
    def load(cls, folder: Path) -> "Original":
        return cls(**load_file(folder / FILE))

    def save(self, folder: Path) -> None:
        save_file(vars(self), folder / FILE)

    def error_after(self, layer: int, states: HiddenStates) -> float:
        """Token by token, or else the huge activations of a few attention sinks would decide it."""
        want, have = self.trace[layer].float(), traced_tokens(states).float()
        return ((have - want).norm(dim=-1) / want.norm(dim=-1).clamp(min=1e-12)).mean().item()


def traced_tokens(states: HiddenStates) -> Tensor:
    """Evenly spaced in the first sequence, which no batch size moves."""
    first = states.batches[0].hidden[0]
    return first[:: max(1, len(first) // TRACED_TOKENS)].to("cpu", copy=True)
