"""Splits and packs documents into sequences of one length, so that nothing is ever padded."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from quant_pipeline.data.documents import Document, Tally
from quant_pipeline.data.prefixes import Prefixes, is_incidental, opening_context, packed_context
from quant_pipeline.data.tokenizer import Tokenizer

if TYPE_CHECKING:
    from quant_pipeline.runtime.images import Illustrated
    from quant_pipeline.runtime.unscored import Span


@dataclass(frozen=True)
class Bundle:
    """Sequences that must stay in one part: a long document's windows, or packed short ones."""

    sequences: list[np.ndarray]
    fingerprints: list[bytes]
    # Set only when the bundle is a single sequence of chats with images.
    illustrated: "Illustrated | None" = None
    # The spans of shared prefixes, which are not scored, keyed by the sequence's bytes.
    unscored: "dict[bytes, list[Span]]" = field(default_factory=dict)


@dataclass
class _Pack:
    """Short documents, joined until they fill a sequence."""

    ids: list[int] = field(default_factory=list)
    fingerprints: list[bytes] = field(default_factory=list)
    spans: "list[Span]" = field(default_factory=list)
    # Documents that shared no prefix when they were added, with their start and end positions.
    firsts: list[tuple[Document, int, int]] = field(default_factory=list)

    def add(
        self,
        document: Document,
        context: list[int],
        body: list[int],
        tokenizer: Tokenizer,
        is_first: bool,
    ) -> None:
        before = len(self.ids)
        self.ids = tokenizer.join(self.ids, context + body) if before else context + body
        self.fingerprints.append(document.fingerprint)
        start = len(self.ids) - len(body)
        if context:
            self.spans.append((before, start))
        if is_first:
            self.firsts.append((document, start, len(self.ids)))

    def unscored(self, prefixes: Prefixes, tokenizer: Tokenizer, length: int) -> "list[Span]":
        """Return the spans of shared prefixes, including those found after a document was added.

        While a pack is being filled, a long document with the same prefix may go to another part.
        """
        late = [
            (start, start + shared)
            for document, start, end in self.firsts
            if 0 < (shared := prefixes.shared_tokens(document, tokenizer)) < end - start
        ]
        return [(start, min(end, length)) for start, end in self.spans + late if start < length]


def bundle_documents(
    documents: Iterable[Document],
    tokenizer: Tokenizer,
    length: int,
    depth: int,
    seen: set[bytes],
    prefixes: Prefixes,
    tally: Tally,
    pack_images: Callable[[Document], Bundle | None] | None = None,
) -> Iterator[Bundle]:
    """Yield bundles with up to `depth` windows of each long document, skipping those in `seen`.

    A document's tokens are its `prefix`, which an earlier document also has, and its `body`. The
    prefix is shortened to a `context` unless repeats make up only a small share of all tokens.
    """
    pack, prefix_tokens, total_tokens = _Pack(), 0, 0
    for document in documents:
        if pack_images and document.illustrated:
            if (bundle := pack_images(document)) and list(unseen(bundle.sequences, seen)):
                yield bundle
            continue
        prefixes.add(document)
        rest = tokenizer.stream(document, length)
        prefix = list(islice(rest, prefixes.shared_tokens(document, tokenizer)))
        keeps_prefix = is_incidental(prefix, length, prefix_tokens, total_tokens)
        context = prefix if keeps_prefix else opening_context(prefix, length)
        body = list(islice(rest, length - len(context)))
        is_long = len(context) + len(body) == length
        if pack.ids and not (is_long or keeps_prefix):
            context = min(context, packed_context(prefix, len(body), tokenizer.special), key=len)
        tally.sharing_a_prefix += bool(prefix)
        tally.prefix_tokens_cut += len(prefix) - (len(context) if body else 0)
        if not body:
            continue
        prefix_tokens, total_tokens = (
            prefix_tokens + len(context),
            total_tokens + len(context) + len(body),
        )
        if is_long:
            opening = context + body
            windows = _windows(opening, rest, tokenizer.window_start(document, opening))
            members, spans = [document.fingerprint], [(0, len(context))] if context else []
        else:
            pack.add(document, context, body, tokenizer, is_first=not prefix)
            if len(pack.ids) < length:
                continue
            opening, rest = pack.ids[:length], iter(pack.ids[length:])
            windows, members = iter([opening]), pack.fingerprints
            spans, pack = pack.unscored(prefixes, tokenizer, length), _Pack()
        if sequences := list(islice(unseen(windows, seen), depth)):
            tally.truncated += next(rest, None) is not None
            unscored = {np.array(opening, dtype=np.int32).tobytes(): spans} if spans else {}
            yield Bundle(sequences, members, unscored=unscored)


def unseen(sequences: Iterable[list[int] | np.ndarray], seen: set[bytes]) -> Iterator[np.ndarray]:
    """Yield the sequences whose fingerprints are not in `seen`, and add them to it."""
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
        # Models use the start token as an attention sink, so every window begins with it.
        window = start + list(islice(rest, len(opening) - len(start)))
