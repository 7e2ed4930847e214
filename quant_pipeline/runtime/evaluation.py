"""Measure how far a model's predictions are from the original model's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Quality:
    # KL(original || quantized), in nats per token.
    kl: float
    kl_p99: float
    perplexity: float
    original_perplexity: float
    top1_agreement: float


@torch.no_grad()
def compare(expected: Iterable[Tensor], actual: Iterable[Tensor], tokens: Tensor) -> Quality:
    """Compare two models' log probabilities, one sequence at a time."""
    return summarize(
        [measure_tokens(*sequence) for sequence in zip(expected, actual, tokens, strict=True)]
    )


def measure_tokens(ref: Tensor, quant: Tensor, ids: Tensor) -> Tensor:
    """Return the KL, loss, original loss and top-1 agreement of each predicted token.

    `ref` and `quant` are the two models' log probabilities. Tokens with a negative id are skipped.
    """
    targets = ids[1:, None].to(ref.device)
    ref, quant = ref[: len(targets)], quant[: len(targets)].to(ref.device)
    if not (scored := targets[:, 0] >= 0).all():
        ref, quant, targets = ref[scored], quant[scored], targets[scored]
    divergence = (ref - quant).mul_(ref.exp()).sum(-1)
    losses = (-quant.gather(1, targets)[:, 0], -ref.gather(1, targets)[:, 0])
    # On a CPU, `max` finds the index in a fraction of the time that `argmax` takes.
    return torch.stack([divergence, *losses, ref.max(-1).indices == quant.max(-1).indices])


def summarize(columns: list[Tensor]) -> Quality:
    measured = torch.cat(columns, dim=1)
    kl, loss, original_loss, agreement = measured.mean(1).tolist()
    return Quality(
        kl, measured[0].quantile(0.99).item(), _exp(loss), _exp(original_loss), agreement
    )


def _exp(loss: float) -> float:
    """Exponentiate a loss, clamped so that a broken model's perplexity doesn't overflow."""
    return math.exp(min(loss, 700))
