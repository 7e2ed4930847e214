"""Turns a source's rows into normalized, deduplicated documents, and counts what it drops."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from typing import TYPE_CHECKING, Any

from quant_pipeline.data.chats import Chat
from quant_pipeline.data.columns import (
    Content,
    choose_columns,
    extract,
    has_column,
    holds_prose,
    unread_columns,
)
from quant_pipeline.data.image_files import Unusable
from quant_pipeline.data.limits import MAX_ROW_CHARACTERS, row_too_long
from quant_pipeline.data.media import media_in
from quant_pipeline.data.rows import Row, quoted_name
from quant_pipeline.data.templates import TOOLS, Rendered, Unrenderable
from quant_pipeline.data.token_ids import TokenIds

if TYPE_CHECKING:
    from quant_pipeline.runtime.images import Illustrated

ROWS_FOR_COLUMN_CHOICE = 8
# Skipping an empty or duplicate row loses no data, so these two reasons give no warning.
EMPTY, DUPLICATE = "no text", "duplicate"
UNREADABLE, REJECTED = "not a chat or text that can be read", "rejected by the chat template"
MEDIA = "images, video or audio"
# Truncating UTF-16 text can leave half of a surrogate pair, on which tokenizers raise.
LONE_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Document:
    text: str
    # A hash for deduplication, which ignores leading and trailing whitespace.
    fingerprint: bytes
    # A rendered chat already holds its special tokens.
    is_chat: bool
    # A pre-tokenized row has these instead of `text`.
    tokens: TokenIds | None = None
    # The chat rendered with its images, for a vision-language model.
    illustrated: "Illustrated | None" = None


@dataclass
class Tally:
    """Counts of how one source's rows were used, skipped or shortened."""

    source: str
    columns: list[str] = field(default_factory=list)
    rows_read: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    # Counts of the fields, turns and reasoning traces that were dropped from the rows used.
    left_out: Counter[str] = field(default_factory=Counter)
    # The number of rows whose text was used without their media, and the kinds of those media.
    rows_without_media: int = 0
    media: set[str] = field(default_factory=set)
    # How many rows' images could not be used, for each reason.
    unusable: Counter[str] = field(default_factory=Counter)
    # The number of documents that repeat an earlier one's prefix, and the prefix tokens dropped.
    sharing_a_prefix: int = 0
    prefix_tokens_cut: int = 0
    # The number of documents that were truncated at the end of their last sequence.
    truncated: int = 0
    # The first row for each reason above, and its fault. These are private and never published.
    first: dict[str, Row] = field(default_factory=dict)
    details: dict[str, str] = field(default_factory=dict)

    @property
    def first_skipped(self) -> dict[str, str]:
        return {reason: self.first[reason].place for reason in self.skipped}

    def note(self, row: Row, reason: str, detail: str = "") -> None:
        self.first.setdefault(reason, row._replace(value=None))
        self.details.setdefault(reason, detail)

    def skip(self, row: Row, reason: str, detail: str = "") -> None:
        self.skipped[reason] += 1
        self.note(row, reason, detail)

    def public_place(self, reason: str) -> str:
        """Return the first affected row's position, without naming files inside the source."""
        row = self.first[reason]
        return row.place if row.file == self.source else f"{row.position} of one of its files"

    def as_json(self, quote_data: bool) -> dict[str, Any]:
        facts = {
            "source": self.source,
            "rows_read": self.rows_read,
            "skipped": dict(self.skipped),
            "left_out": dict(self.left_out),
            "images_left_out": dict(self.unusable),
            "sharing_a_prefix": self.sharing_a_prefix,
            "prefix_tokens_cut": self.prefix_tokens_cut,
            "truncated": self.truncated,
        }
        quoted = {
            "columns": self.columns,
            "first_skipped": self.first_skipped,
            "details": {reason: detail for reason, detail in self.details.items() if detail},
        }
        return facts | quoted if quote_data else facts


def read_documents(
    rows: Iterator[Row],
    render: Callable[[Chat], Rendered | None],
    tally: Tally,
    seen: set[bytes],
    column: str | None = None,
    column_is_required: bool = True,
    illustrate: Callable[[Row, Content, Document], Document] | None = None,
) -> Iterator[Document]:
    """Yield each document whose fingerprint is not yet in `seen`, which all sources share."""
    for row, content in _contents(rows, column, column_is_required, tally):
        tally.rows_read += 1
        if content is None:
            tally.skip(row, UNREADABLE if holds_prose(row) else EMPTY)
            continue
        try:
            document, left_out = _document(content, render, row)
        except Unrenderable as error:
            tally.skip(row, REJECTED, str(error))
            continue
        kinds, unusable = media_in(row.value), None
        if "images" in kinds and not isinstance(content, TokenIds):
            try:
                if illustrate is None:
                    raise Unusable("this model sees no images")
                document, kinds = illustrate(row, content, document), kinds - {"images"}
            except Unusable as error:
                unusable = error
        if document.fingerprint in seen:
            tally.skip(row, DUPLICATE)
            continue
        seen.add(document.fingerprint)
        tally.left_out += left_out
        if kinds:
            tally.rows_without_media += 1
            tally.media |= kinds
            tally.note(row, MEDIA)
        if unusable:
            tally.unusable[unusable.reason] += 1
            tally.note(row, unusable.reason, unusable.detail)
        yield document


def _document(
    content: Content | TokenIds, render: Callable[[Chat], Rendered | None], row: Row
) -> tuple[Document, Counter[str]]:
    """Return a row's document, and counts of the row's fields that were dropped from it."""
    if isinstance(content, TokenIds):
        fingerprint = _fingerprint(str(content.ids))
        return Document("", fingerprint, is_chat=False, tokens=content), Counter()
    left_out = Counter(
        f"cells of the column {quoted_name(n)}" for n in unread_columns(row, content)
    )
    rendered = render(content) if isinstance(content, Chat) else None
    is_chat = bool(rendered and rendered.text)
    if not isinstance(content, Chat):
        text = content
    elif rendered and is_chat:
        text = rendered.text
        left_out += content.unparsed + rendered.left_out
    else:
        text = content.as_plain_text()
        left_out += content.unparsed + Counter({TOOLS: len(content.tools or ())})
    if len(text) > MAX_ROW_CHARACTERS:
        raise row_too_long(row.place)
    text = _clean(text)
    return Document(text, _fingerprint(text.strip()), is_chat), left_out


def _fingerprint(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _contents(
    rows: Iterator[Row], column: str | None, required: bool, tally: Tally
) -> Iterator[tuple[Row, Content | TokenIds | None]]:
    # Each file in a folder may have different columns.
    for _, group in groupby(rows, key=lambda row: (row.folder, row.file)):
        head = list(islice(group, ROWS_FOR_COLUMN_CHOICE))
        given = column if column and (required or has_column(head, column)) else None
        columns = choose_columns(head, given)
        tally.columns += [name for name in columns if name not in tally.columns]
        for row in chain(head, group):
            yield row, extract(row, columns, guessed=not given)


def _clean(text: str) -> str:
    """Remove differences between operating systems: byte-order marks, CRLF and Unicode forms."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    return unicodedata.normalize("NFC", LONE_SURROGATE.sub("\ufffd", text))
