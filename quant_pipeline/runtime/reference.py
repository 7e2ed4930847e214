"""The original model's forward pass, which every plan and checkpoint is measured against."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from quant_pipeline.runtime.driver import gather_hidden, run_model
from quant_pipeline.runtime.evaluation import Quality, measure_tokens, summarize
from quant_pipeline.runtime.layer import Batch, HiddenStates
from quant_pipeline.runtime.ranks import ranks
from quant_pipeline.runtime.streaming import StreamedModel


@dataclass(frozen=True)
class Reference:
    """Holds the original's last hidden states, and computes logits one sequence at a time."""

    model: StreamedModel
    tokens: Tensor
    # [sequence, token, hidden], after the last layer.
    last: Tensor

    @classmethod
    def run(cls, model: StreamedModel, tokens: Tensor) -> Self:
        rank_tokens = tokens[ranks().share(len(tokens))]
        return cls(
            model,
            tokens,
            gather_hidden(run_model(model, rank_tokens, title="Running the original")),
        )

    def own_share(self) -> "Reference":
        """Return the reference for only the sequences that this rank scores."""
        share = ranks().share(len(self.tokens))
        return Reference(self.model, self.tokens[share], self.last[share])

    def beside(self, *others: HiddenStates) -> Iterator[tuple[Tensor, ...]]:
        """Yield each sequence's tokens and its log probabilities, the original's first."""
        original = HiddenStates([Batch(self.tokens, self.last, [])])
        return zip(
            self.tokens, *map(self.model.log_probabilities, (original, *others)), strict=True
        )

    @torch.no_grad()
    def qualities(self, *others: HiddenStates) -> list[Quality]:
        """Compare each of `others` with the original in one pass, as the output head is costly."""
        measured = [
            [measure_tokens(ref, quant, self.model.labels(ids)) for quant in rest]
            for ids, ref, *rest in self.beside(*others)
        ]
        return [summarize(list(column)) for column in zip(*measured, strict=True)]
