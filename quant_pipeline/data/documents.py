"""Turns a source's rows into clean, distinct documents, and counts what it leaves out."""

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
    from quant_pipeline.models.images import Illustrated

ROWS_TO_JUDGE_BY = 8
# Rows that are skipped for these reasons hold nothing that calibration lacks.
EMPTY, DUPLICATE = "no text", "duplicate"
UNREADABLE, REJECTED = "not a chat or text that can be read", "rejected by the chat template"
MEDIA = "images, video or audio"
# Half of an emoji, as left by cutting UTF-16 text. Tokenizers raise on it.
LONE_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Document:
    text: str
    # The same for texts that differ only in the space around them.
    fingerprint: bytes
    # A rendered chat already holds its special tokens.
    is_chat: bool
    # In place of the text, for a row that is tokenized already.
    tokens: TokenIds | None = None
    # The same chat with its images, for a model that sees them.
    illustrated: "Illustrated | None" = None


@dataclass
class Tally:
    """What became of one source's rows."""

    source: str
    columns: list[str] = field(default_factory=list)
    rows_read: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    # How many of each field, turn or trace were in the rows that were used, but not in their text.
    left_out: Counter[str] = field(default_factory=Counter)
    # How many rows gave their text but not their images, video or audio, and which of those.
    rows_without_media: int = 0
    media: set[str] = field(default_factory=set)
    # How many rows' images could not be used, for each reason.
    unusable: Counter[str] = field(default_factory=Counter)
    # How many documents began with a prefix of an earlier one, and how many of its tokens were cut.
    sharing_a_prefix: int = 0
    prefix_tokens_cut: int = 0
    # How many documents went on past the end of their sequences.
    truncated: int = 0
    # The first row for each reason above, and what was wrong with it. Neither may be published.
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
        """A place for a finding, which names the source but none of the files inside it."""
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
    """Yield each document that isn't in `seen`, which sources share, and add it there."""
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
    """The document, and what of the row is not in it."""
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
    # The files of a folder may each have columns of their own.
    for _, group in groupby(rows, key=lambda row: row.file):
        head = list(islice(group, ROWS_TO_JUDGE_BY))
        given = column if column and (required or has_column(head, column)) else None
        columns = choose_columns(head, given)
        tally.columns += [name for name in columns if name not in tally.columns]
        for row in chain(head, group):
            yield row, extract(row, columns, guessed=not given)


def _clean(text: str) -> str:
    """Undo what an operating system does to text: its line ends and its way of storing accents."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    return unicodedata.normalize("NFC", LONE_SURROGATE.sub("\ufffd", text))
