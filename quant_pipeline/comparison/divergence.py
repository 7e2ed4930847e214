"""Run a checkpoint from its files, one layer at a time, and measure it against the original."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from quant_pipeline.data.dataset import load_tokens
from quant_pipeline.inspector.numbers.simulation import run_checkpoint
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.runtime.evaluation import measure_tokens
from quant_pipeline.runtime.images import load_images
from quant_pipeline.runtime.layer import Batch, HiddenStates
from quant_pipeline.runtime.reference import Reference
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.runtime.unscored import load_unscored

REFERENCE_FILE = "reference.safetensors"
# Logits are computed for this many positions at a time, so that long sequences fit.
POSITIONS = 2048


class Divergence(TypedDict):
    """Each sequence's number of scored tokens, and the sums of four measures over them."""

    tokens: list[int]
    kl: list[float]
    loss: list[float]
    original_loss: list[float]
    top1_agreement: list[float]
    kl_p99: float


def save_reference(source: Path, dataset: Path, out: Path, device: str) -> None:
    """Run the original, and save its last hidden states, which are far smaller than its logits."""
    model = StreamedModel(source, device, images=load_images(source, dataset))
    reference = Reference.run(model, load_tokens(dataset, "held_out"))
    save_file({"last": reference.last}, out / REFERENCE_FILE)


@torch.no_grad()
def measure(
    checkpoint: StoredCheckpoint, source: Path, dataset: Path, reference: Path, device: str
) -> Divergence | None:
    """Return None if the checkpoint's predictions are not finite."""
    tokens, images = load_tokens(dataset, "held_out"), load_images(source, dataset)
    model, states = run_checkpoint(checkpoint, tokens, device, images)
    # Only the original's final norm and head are read.
    original = StreamedModel(source, device, images=images, unscored=load_unscored(dataset))
    expected = HiddenStates([Batch(tokens, load_file(reference / REFERENCE_FILE)["last"], [])])
    sequences = [
        torch.cat([*_measure_sequence(original, model, *pair)], 1).double().cpu()
        for pair in zip(_each_sequence(expected), _each_sequence(states), strict=True)
    ]
    totals = torch.stack([measured.sum(1) for measured in sequences], 1)
    if not totals.isfinite().all():
        return None
    kl, loss, original_loss, agreement = totals.tolist()
    return {
        "tokens": [measured.shape[1] for measured in sequences],
        "kl": kl,
        "loss": loss,
        "original_loss": original_loss,
        "top1_agreement": agreement,
        "kl_p99": float(np.quantile(torch.cat(sequences, 1)[0].numpy(), 0.99)),
    }


def _each_sequence(states: HiddenStates) -> Iterator[HiddenStates]:
    for batch in states:
        for tokens, hidden in zip(batch.tokens.split(1), batch.hidden.split(1), strict=True):
            yield HiddenStates([Batch(tokens, hidden, [])], states.head)


def _measure_sequence(
    original: StreamedModel, model: StreamedModel, expected: HiddenStates, actual: HiddenStates
) -> Iterator[Tensor]:
    """Yield `measure_tokens` for each stretch of one sequence's positions."""
    labels = original.labels(expected.batches[0].tokens[0])
    for first in range(0, len(labels) - 1, POSITIONS):
        span = slice(first, first + POSITIONS)
        (ref,) = original.log_probabilities(_positions(expected, span))
        (quant,) = model.log_probabilities(_positions(actual, span))
        yield measure_tokens(ref, quant, labels[first : span.stop + 1])


def _positions(states: HiddenStates, span: slice) -> HiddenStates:
    return states.map(lambda batch: Batch(batch.tokens[:, span], batch.hidden[:, span], []))
