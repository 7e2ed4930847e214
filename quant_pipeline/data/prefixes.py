"""Finds the prefix that a document shares with an earlier one, such as a system prompt."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from operator import eq

from quant_pipeline.data.documents import Document
from quant_pipeline.data.tokenizer import Tokenizer

# A shorter shared prefix is only a turn's header or a coincidence, and is ignored.
MIN_CHAT_PREFIX, MIN_TEXT_PREFIX = 16, 32
# Documents are compared up to this length, which is about 64,000 tokens of English.
MAX_COMPARED_CHARACTERS = 1 << 18
# A prefix may take this share of the tokens before it is shortened.
PREFIX_SHARE = 0.25
# Prefixes are not shortened while they make up less than this share of a source's tokens.
INCIDENTAL_SHARE = 0.05
# A prefix up to this many tokens, such as a template's default system prompt, is not shortened.
SHORT_PREFIX = 64
# A turn's header is about this long, and begins at the prefix's last few special tokens.
HEADER_TOKENS = 16
LONGEST_WORD = 24


@dataclass
class Prefixes:
    # The start of each document, sorted, so that its longest shared prefix is with a neighbour.
    openings: list[str] = field(default_factory=list)
    # The prefixes that were long enough to count.
    shared: set[str] = field(default_factory=set)

    def add(self, document: Document) -> str:
        """Remember a document, and return the longest prefix that it shares with an earlier one."""
        insort(self.openings, _opening(document))
        return self._longest(document)

    def shared_tokens(self, document: Document, tokenizer: Tokenizer) -> int:
        """Return how many leading tokens an added document shares with another, or 0 if few."""
        minimum = MIN_CHAT_PREFIX if document.is_chat else MIN_TEXT_PREFIX
        if (count := len(prefix := self._longest(document))) >= minimum and not document.tokens:
            prefix_ids = tokenizer.stream(replace(document, text=prefix), count)
            count = _common_length(prefix_ids, tokenizer.stream(document, count // 4))
        if count < minimum:
            return 0
        self.shared.add(prefix)
        return count

    def _longest(self, document: Document) -> str:
        place = bisect_left(self.openings, text := _opening(document))
        others = self.openings[max(place - 1, 0) : place] + self.openings[place + 1 : place + 2]
        end = max((_common_length(text, other) for other in others), default=0)
        if not (document.is_chat or document.tokens or end == len(text)):
            # End the prefix at a word boundary, not inside two words that merely begin alike.
            near = range(end, max(end - LONGEST_WORD, 0), -1)
            end = next((place for place in near if text[place].isspace()), end)
        return text[:end]


def is_incidental(prefix: list[int], length: int, prefix_tokens: int, total_tokens: int) -> bool:
    """Return whether prefixes are so small a share of the tokens that this one can stay whole."""
    return (
        len(prefix) <= length // 2
        and prefix_tokens + len(prefix) <= INCIDENTAL_SHARE * total_tokens
    )


def opening_context(prefix: list[int], length: int) -> list[int]:
    """Shorten a prefix that begins a sequence. A long one keeps only its start and its end."""
    limit = int(PREFIX_SHARE * length)
    if len(prefix) <= max(limit, min(SHORT_PREFIX, length // 2)):
        return prefix
    return prefix[: limit - limit // 2] + prefix[len(prefix) - limit // 2 :]


def packed_context(prefix: list[int], body_tokens: int, special: frozenset[int]) -> list[int]:
    """Shorten the prefix of a document packed after another. A long one keeps its turn header."""
    if len(prefix) <= max(PREFIX_SHARE * (len(prefix) + body_tokens), SHORT_PREFIX):
        return prefix
    special_positions = [
        position for position, token in enumerate(prefix) if position and token in special
    ]
    if not special_positions:
        return []
    start = next(
        position
        for position in special_positions
        if position > special_positions[-1] - HEADER_TOKENS // 2
    )
    return prefix[start : start + HEADER_TOKENS]


def _opening(document: Document) -> str:
    """Return the start of a document as a string. Token ids become one character each."""
    ids = document.tokens.ids[:MAX_COMPARED_CHARACTERS] if document.tokens else []
    return (
        "".join(chr(token % 0x110000) for token in ids) or document.text[:MAX_COMPARED_CHARACTERS]
    )


def _common_length(first: Iterable[object], second: Iterable[object]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))
