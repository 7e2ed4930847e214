"""The original model's pass over some text, which every plan and checkpoint is measured against."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from quant_pipeline.models.driver import gather_hidden, run_model
from quant_pipeline.models.evaluation import Quality, measure_tokens, summarize
from quant_pipeline.models.layer import Batch, HiddenStates
from quant_pipeline.models.ranks import ranks
from quant_pipeline.models.streaming import StreamedModel


@dataclass(frozen=True)
class Reference:
    """Keeps hidden states. Logits exist for one sequence at a time."""

    model: StreamedModel
    tokens: Tensor
    # [sequence, token, hidden], after the last layer.
    last: Tensor

    @classmethod
    def run(cls, model: StreamedModel, tokens: Tensor) -> Self:
        own = tokens[ranks().share(len(tokens))]
        return cls(
            model, tokens, gather_hidden(run_model(model, own, title="Running the original"))
        )

    def own_share(self) -> "Reference":
        """The sequences that this rank scores."""
        own = ranks().share(len(self.tokens))
        return Reference(self.model, self.tokens[own], self.last[own])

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
