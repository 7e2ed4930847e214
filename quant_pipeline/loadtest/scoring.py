"""Score the calibrated model, RTN and the embedded engine against the original."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from quant_pipeline.loadtest.agreement import Agreement
from quant_pipeline.runtime.evaluation import Quality, measure_tokens, summarize
from quant_pipeline.runtime.layer import HiddenStates
from quant_pipeline.runtime.reference import Reference
from quant_pipeline.runtime.streaming import StreamedModel


@dataclass(frozen=True)
class Scores:
    """Each model's quality against the original, or None if that model was not scored."""

    planned: Quality
    nearest: Quality | None
    engine: Quality | None
    agreement: Agreement | None
    # Each scored token's KL and position, on the engine if there is one.
    token_kl: Tensor
    positions: Tensor


@torch.no_grad()
def score(
    reference: Reference,
    calibrated_states: HiddenStates,
    nearest: HiddenStates | None = None,
    engine_logits: Callable[[Tensor], Tensor] | None = None,
) -> Scores:
    """Make every comparison in one pass, because the output head is the expensive part."""
    columns: dict[str, list[Tensor]] = defaultdict(list)
    positions = []
    for tokens, original, planned, *rtn in reference.beside(
        *filter(None, (calibrated_states, nearest))
    ):
        labels = reference.model.labels(tokens)
        positions.append((labels[1:] >= 0).nonzero()[:, 0].cpu())
        columns["planned"].append(measure_tokens(original, planned, labels))
        if rtn:
            columns["nearest"].append(measure_tokens(original, rtn[0], labels))
        if engine_logits:
            served = engine_logits(tokens).to(original.device).float().log_softmax(-1)
            columns["engine"].append(measure_tokens(original, served, labels))
            columns["distance"].append(measure_tokens(planned, served, labels))
    qualities = {name: summarize(measured) for name, measured in columns.items()}
    agreement = None
    if engine_logits:
        kls = (torch.cat(columns[name], dim=1)[0] for name in ("planned", "engine", "distance"))
        agreement = Agreement.from_tokens("kl", *kls)
    token_kl = torch.cat(columns["engine" if engine_logits else "planned"], dim=1)[0].cpu()
    others = qualities.get("nearest"), qualities.get("engine")
    return Scores(qualities["planned"], *others, agreement, token_kl, torch.cat(positions))


@torch.no_grad()
def weights_distance(
    model: StreamedModel, states: HiddenStates, engine_logits: Callable[[Tensor], Tensor]
) -> float:
    """Return the median KL from the calibrated model to an engine, with activations unquantized.

    Without activation quantization nothing is chaotic, so a single misread layer shows. The median
    ignores the few tokens at which a last-bit difference picks another expert.
    """
    (tokens,) = states.batches[0].tokens
    return _median_kl(next(model.log_probabilities(states)), engine_logits(tokens), tokens)


@torch.no_grad()
def original_distance(reference: Reference, engine_logits: Callable[[Tensor], Tensor]) -> float:
    """Return the median KL from our original model to the engine's, on the first sequence."""
    tokens, expected = next(reference.beside())
    return _median_kl(expected, engine_logits(tokens), reference.model.labels(tokens))


def _median_kl(expected: Tensor, logits: Tensor, tokens: Tensor) -> float:
    served = logits.to(expected.device).float().log_softmax(-1)
    return measure_tokens(expected, served, tokens)[0].median().item()
