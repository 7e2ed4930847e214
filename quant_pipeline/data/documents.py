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
from quant_pipeline.data.columns import Content, choose_columns, extract, has_column
from quant_pipeline.data.image_files import Unusable
from quant_pipeline.data.limits import MAX_ROW_CHARACTERS, row_too_long
from quant_pipeline.data.media import media_in
from quant_pipeline.data.rows import Row
from quant_pipeline.data.token_ids import TokenIds

if TYPE_CHECKING:
    from quant_pipeline.models.images import Illustrated

ROWS_TO_JUDGE_BY = 8
MOST_REASONS = 3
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
    # The first row skipped for each reason.
    first_skipped: dict[str, str] = field(default_factory=dict)
    # The place of each row that gave its text but not its images, video or audio, and which.
    media: list[tuple[str, set[str]]] = field(default_factory=list)
    # The first row whose images were left out, for each of the first few reasons.
    unusable: dict[str, str] = field(default_factory=dict)

    def skip(self, row: Row, reason: str) -> None:
        self.skipped[reason] += 1
        self.first_skipped.setdefault(reason, row.place)

    def as_json(self) -> dict[str, Any]:
        facts = {
            name: value for name, value in vars(self).items() if name not in ("media", "unusable")
        }
        return facts | {"skipped": dict(self.skipped)}


class Unrenderable(Exception):
    """The model's chat template rejects a chat, such as one whose roles don't alternate."""


def read_documents(
    rows: Iterator[Row],
    render: Callable[[Chat], str | None],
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
            tally.skip(row, "no text")
            continue
        try:
            document = _document(content, render, row.place)
        except Unrenderable as error:
            tally.skip(row, f"rejected by the chat template ({error})")
            continue
        kinds = media_in(row.value)
        if "images" in kinds and not isinstance(content, TokenIds):
            try:
                if illustrate is None:
                    raise Unusable("this model sees no images")
                document, kinds = illustrate(row, content, document), kinds - {"images"}
            except Unusable as reason:
                if len(tally.unusable) < MOST_REASONS:
                    tally.unusable.setdefault(str(reason), row.position)
        if document.fingerprint in seen:
            tally.skip(row, "duplicate")
            continue
        seen.add(document.fingerprint)
        if kinds:
            tally.media.append((row.place, kinds))
        yield document


def _document(
    content: Content | TokenIds, render: Callable[[Chat], str | None], place: str
) -> Document:
    if isinstance(content, TokenIds):
        return Document("", _fingerprint(str(content.ids)), is_chat=False, tokens=content)
    rendered = render(content) if isinstance(content, Chat) else None
    text = rendered or (content.as_plain_text() if isinstance(content, Chat) else content)
    if len(text) > MAX_ROW_CHARACTERS:
        raise row_too_long(place)
    text = _clean(text)
    return Document(text, _fingerprint(text.strip()), is_chat=bool(rendered))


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
