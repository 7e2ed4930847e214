"""The positions in a data set's sequences that are only context, such as a shared system prompt.

As with images, a sequence's positions are found by its tokens, so the stages pass only tokens.
"""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from torch import Tensor

from quant_pipeline.runtime.images import sequence_key

FILE = "unscored.json"
# A start and an end, as in a slice.
Span = tuple[int, int]
Unscored = dict[str, list[Span]]


def save_unscored(folder: Path, sequences: Iterable[tuple[Tensor, Sequence[Span]]]) -> None:
    if index := {sequence_key(tokens): spans for tokens, spans in sequences}:
        (folder / FILE).write_text(json.dumps(index))


def load_unscored(dataset: Path) -> Unscored:
    """A data set without the file is scored at every position."""
    return json.loads((dataset / FILE).read_text()) if (dataset / FILE).is_file() else {}


def mask_unscored(labels: Tensor, tokens: Tensor, unscored: Unscored) -> Tensor:
    """One sequence's labels, with -1 at its unscored positions."""
    labels = labels.clone()
    for start, end in unscored.get(sequence_key(tokens), ()):
        labels[start:end] = -1
    return labels
