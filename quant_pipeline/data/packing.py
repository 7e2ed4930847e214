"""Cuts and joins documents into sequences of one length, so that nothing is ever padded."""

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
    from quant_pipeline.models.images import Illustrated
    from quant_pipeline.models.unscored import Span


@dataclass(frozen=True)
class Bundle:
    """Sequences that go to one part together: a long document's windows, or short ones packed."""

    sequences: list[np.ndarray]
    fingerprints: list[bytes]
    # For a single sequence of chats with images.
    illustrated: "Illustrated | None" = None
    # Where a sequence holds a shared prefix, by the sequence's bytes.
    unscored: "dict[bytes, list[Span]]" = field(default_factory=dict)


@dataclass
class _Pack:
    """Short documents, joined until they fill a sequence."""

    ids: list[int] = field(default_factory=list)
    fingerprints: list[bytes] = field(default_factory=list)
    spans: "list[Span]" = field(default_factory=list)
    # The documents that were the first with their opening, and where their tokens start and end.
    firsts: list[tuple[Document, int, int]] = field(default_factory=list)

    def add(
        self,
        document: Document,
        context: list[int],
        own: list[int],
        tokenizer: Tokenizer,
        is_first: bool,
    ) -> None:
        before = len(self.ids)
        self.ids = tokenizer.join(self.ids, context + own) if before else context + own
        self.fingerprints.append(document.fingerprint)
        start = len(self.ids) - len(own)
        if context:
            self.spans.append((before, start))
        if is_first:
            self.firsts.append((document, start, len(self.ids)))

    def unscored(self, prefixes: Prefixes, tokenizer: Tokenizer, length: int) -> "list[Span]":
        """While a pack waits to be filled, a long document may take its prefix to another part."""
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
    """Take up to `depth` windows from each long document. No sequence in `seen` is repeated."""
    pack, repeated, taken = _Pack(), 0, 0
    for document in documents:
        if pack_images and document.illustrated:
            if (bundle := pack_images(document)) and list(unseen(bundle.sequences, seen)):
                yield bundle
            continue
        prefixes.add(document)
        rest = tokenizer.stream(document, length)
        prefix = list(islice(rest, prefixes.shared_tokens(document, tokenizer)))
        is_whole = is_incidental(prefix, length, repeated, taken)
        context = prefix if is_whole else opening_context(prefix, length)
        own = list(islice(rest, length - len(context)))
        is_long = len(context) + len(own) == length
        if pack.ids and not (is_long or is_whole):
            context = min(context, packed_context(prefix, len(own), tokenizer.special), key=len)
        tally.sharing_a_prefix += bool(prefix)
        tally.prefix_tokens_cut += len(prefix) - (len(context) if own else 0)
        if not own:
            continue
        repeated, taken = repeated + len(context), taken + len(context) + len(own)
        if is_long:
            opening = context + own
            windows = _windows(opening, rest, tokenizer.window_start(document, opening))
            members, spans = [document.fingerprint], [(0, len(context))] if context else []
        else:
            pack.add(document, context, own, tokenizer, is_first=not prefix)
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
