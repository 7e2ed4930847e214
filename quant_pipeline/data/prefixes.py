"""Finds the prefix that a document shares with an earlier one, such as a system prompt."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from operator import eq

from quant_pipeline.data.documents import Document
from quant_pipeline.data.tokenizer import Tokenizer

# Shorter prefixes are a turn's header, or chance.
FEWEST_CHAT_TOKENS, FEWEST_TEXT_TOKENS = 16, 32
# This much of each document is remembered, which is about 64,000 tokens of English.
MOST_CHARACTERS = 1 << 18
# A prefix may take this share of the tokens before it is shortened.
PREFIX_SHARE = 0.25
# Prefixes are left whole while they make up less than this share of a source's tokens.
INCIDENTAL_SHARE = 0.05
# A prefix of this many tokens, such as a template's default system prompt, is left whole.
SHORT_PREFIX = 64
# A turn's header is about this long, and begins at the prefix's last few special tokens.
HEADER_TOKENS = 16
LONGEST_WORD = 24


@dataclass
class Prefixes:
    # Sorted, so that a text shares its longest prefix with one of its neighbours.
    openings: list[str] = field(default_factory=list)
    # The prefixes that were long enough to count.
    shared: set[str] = field(default_factory=set)

    def add(self, document: Document) -> str:
        """Remember a document, and return what it shares with any other so far."""
        insort(self.openings, _opening(document))
        return self._longest(document)

    def shared_tokens(self, document: Document, tokenizer: Tokenizer) -> int:
        """For a document that was added, how many of its first tokens another has too."""
        fewest = FEWEST_CHAT_TOKENS if document.is_chat else FEWEST_TEXT_TOKENS
        if (count := len(prefix := self._longest(document))) >= fewest and not document.tokens:
            alone = tokenizer.stream(replace(document, text=prefix), count)
            count = _common_length(alone, tokenizer.stream(document, count // 4))
        if count < fewest:
            return 0
        self.shared.add(prefix)
        return count

    def _longest(self, document: Document) -> str:
        place = bisect_left(self.openings, text := _opening(document))
        others = self.openings[max(place - 1, 0) : place] + self.openings[place + 1 : place + 2]
        end = max((_common_length(text, other) for other in others), default=0)
        if not (document.is_chat or document.tokens or end == len(text)):
            # A word that two texts only begin alike belongs to each of them.
            near = range(end, max(end - LONGEST_WORD, 0), -1)
            end = next((place for place in near if text[place].isspace()), end)
        return text[:end]


def is_incidental(prefix: list[int], length: int, repeated: int, taken: int) -> bool:
    """Of the tokens `taken` so far, `repeated` were prefixes. A few such crowd out nothing."""
    return len(prefix) <= length // 2 and repeated + len(prefix) <= INCIDENTAL_SHARE * taken


def opening_context(prefix: list[int], length: int) -> list[int]:
    """What a sequence begins with. A long prefix gives its start and its end."""
    most = int(PREFIX_SHARE * length)
    if len(prefix) <= max(most, min(SHORT_PREFIX, length // 2)):
        return prefix
    return prefix[: most - most // 2] + prefix[len(prefix) - most // 2 :]


def packed_context(prefix: list[int], own_tokens: int, special: frozenset[int]) -> list[int]:
    """What precedes a document that is packed after another. A long prefix gives only a header."""
    if len(prefix) <= max(PREFIX_SHARE * (len(prefix) + own_tokens), SHORT_PREFIX):
        return prefix
    marks = [position for position, token in enumerate(prefix) if position and token in special]
    if not marks:
        return []
    start = next(position for position in marks if position > marks[-1] - HEADER_TOKENS // 2)
    return prefix[start : start + HEADER_TOKENS]


def _opening(document: Document) -> str:
    """Token ids are compared as a string too, with one character for each."""
    ids = document.tokens.ids[:MOST_CHARACTERS] if document.tokens else []
    return "".join(chr(one % 0x110000) for one in ids) or document.text[:MOST_CHARACTERS]


def _common_length(one: Iterable[object], other: Iterable[object]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))
