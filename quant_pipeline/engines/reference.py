"""What an engine is measured against: the original model, and the plan as we simulate it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from quant_pipeline.engines.agreement import Agreement
from quant_pipeline.models.evaluation import Quality, measure_tokens, run_model, summarize
from quant_pipeline.models.streaming import Overlay, Stream, StreamedModel

Overlays = Callable[[int], Overlay]


@dataclass(frozen=True)
class Reference:
    """Keeps the last hidden states. Logits exist for one sequence at a time."""

    model: StreamedModel
    plan: Overlays
    tokens: Tensor
    original: Stream
    planned: Stream

    @classmethod
    def run(cls, model: StreamedModel, plan: Overlays, tokens: Tensor) -> "Reference":
        return cls(model, plan, tokens, run_model(model, tokens), run_model(model, tokens, plan))

    def sequences(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each sequence's tokens, and its log probabilities by the original and by the plan."""
        streams = map(self.model.log_probabilities, (self.original, self.planned))
        return zip(self.tokens, *streams, strict=True)


@dataclass(frozen=True)
class Scores:
    """Qualities against the original. Each is None if that model was not scored."""

    planned: Quality
    nearest: Quality | None
    engine: Quality | None
    agreement: Agreement | None


@torch.no_grad()
def score(
    reference: Reference,
    nearest: Stream | None = None,
    engine_logits: Callable[[Tensor], Tensor] | None = None,
) -> Scores:
    """Make every comparison in one pass, since the output head is the costly part."""
    columns: dict[str, list[Tensor]] = defaultdict(list)
    nearest_sequences = reference.model.log_probabilities(nearest) if nearest else None
    for tokens, original, planned in reference.sequences():
        columns["planned"].append(measure_tokens(original, planned, tokens))
        if nearest_sequences:
            columns["nearest"].append(measure_tokens(original, next(nearest_sequences), tokens))
        if engine_logits:
            served = engine_logits(tokens).to(original.device).float().log_softmax(-1)
            columns["engine"].append(measure_tokens(original, served, tokens))
            columns["distance"].append(measure_tokens(planned, served, tokens))
    qualities = {name: summarize(measured) for name, measured in columns.items()}
    agreement = None
    if engine_logits:
        kls = (torch.cat(columns[name], dim=1)[0] for name in ("planned", "engine", "distance"))
        agreement = Agreement.from_tokens("kl", *kls)
    return Scores(
        qualities["planned"], qualities.get("nearest"), qualities.get("engine"), agreement
    )
