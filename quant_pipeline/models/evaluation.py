"""How far a model's predictions are from the original's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Quality:
    # KL(original || quantized), in nats a token.
    kl: float
    kl_p99: float
    perplexity: float
    original_perplexity: float
    top1_agreement: float


@torch.no_grad()
def compare(expected: Iterable[Tensor], got: Iterable[Tensor], tokens: Tensor) -> Quality:
    """Compare two models' log probabilities, one sequence at a time."""
    return summarize([measure_tokens(*one) for one in zip(expected, got, tokens, strict=True)])


def measure_tokens(want: Tensor, have: Tensor, ids: Tensor) -> Tensor:
    """For each predicted token of a sequence: KL, loss, the original's loss, and agreement.

    A negative id is not predicted.
    """
    targets = ids[1:, None].to(want.device)
    want, have = want[: len(targets)], have[: len(targets)].to(want.device)
    if not (scored := targets[:, 0] >= 0).all():
        want, have, targets = want[scored], have[scored], targets[scored]
    divergence = (want - have).mul_(want.exp()).sum(-1)
    losses = (-have.gather(1, targets)[:, 0], -want.gather(1, targets)[:, 0])
    # On a CPU, `max` finds the index in a fraction of the time that `argmax` takes.
    return torch.stack([divergence, *losses, want.max(-1).indices == have.max(-1).indices])


def summarize(columns: list[Tensor]) -> Quality:
    measured = torch.cat(columns, dim=1)
    kl, loss, original_loss, agreement = measured.mean(1).tolist()
    return Quality(
        kl, measured[0].quantile(0.99).item(), _exp(loss), _exp(original_loss), agreement
    )


def _exp(loss: float) -> float:
    """A wrecked model's loss must give a perplexity, not an overflow."""
    return math.exp(min(loss, 700))
