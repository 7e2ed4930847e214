"""Cuts and joins documents into sequences of one length, so that nothing is ever padded."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from quant_pipeline.data.documents import Document
from quant_pipeline.data.tokenizer import Tokenizer

if TYPE_CHECKING:
    from quant_pipeline.models.images import Illustrated


@dataclass(frozen=True)
class Bundle:
    """Sequences that go to one part together: a long document's windows, or short ones packed."""

    sequences: list[np.ndarray]
    fingerprints: list[bytes]
    # For a single sequence of chats with images.
    illustrated: "Illustrated | None" = None


def bundle_documents(
    documents: Iterable[Document],
    tokenizer: Tokenizer,
    length: int,
    depth: int,
    seen: set[bytes],
    pack_images: Callable[[Document], Bundle | None] | None = None,
) -> Iterator[Bundle]:
    """Take up to `depth` windows from each long document. No sequence in `seen` is repeated."""
    pack: list[int] = []
    packed: list[bytes] = []
    for document in documents:
        if pack_images and document.illustrated:
            if (bundle := pack_images(document)) and list(unseen(bundle.sequences, seen)):
                yield bundle
            continue
        ids = tokenizer.stream(document, length)
        opening = list(islice(ids, length))
        if len(opening) == length:
            windows, members = _windows(opening, ids, tokenizer.start), [document.fingerprint]
        else:
            pack = tokenizer.join(pack, opening) if pack else opening
            packed.append(document.fingerprint)
            if len(pack) < length:
                continue
            windows, members = iter([pack[:length]]), packed
            pack, packed = [], []
        if sequences := list(islice(unseen(windows, seen), depth)):
            yield Bundle(sequences, members)


def unseen(sequences: Iterable[list[int] | np.ndarray], seen: set[bytes]) -> Iterator[np.ndarray]:
    """Chats that share a long system prompt differ only after their first window."""
    for ids in sequences:
        sequence = np.array(ids, dtype=np.int32)
        fingerprint = hashlib.blake2b(sequence.tobytes(), digest_size=16).digest()
        if fingerprint not in seen:
            seen.add(fingerprint)
            yield sequence


def _windows(opening: list[int], rest: Iterator[int], start: list[int]) -> Iterator[list[int]]:
    window = opening
    while len(window) == len(opening):
        yield window
        # Models park their attention on the start token, so every window gets one.
        window = start + list(islice(rest, len(opening) - len(start)))
