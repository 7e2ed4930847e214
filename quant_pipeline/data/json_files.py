"""Streams rows out of JSON Lines, a JSON array, or an object that wraps such an array.

`datasets` loads a whole array at once and can't name the line of a mistake, so this feeds the
standard decoder one value at a time.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from quant_pipeline.data import limits
from quant_pipeline.data.chats import is_message
from quant_pipeline.data.decoding import read_chunks
from quant_pipeline.data.rows import Row
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.files import Location

# Joined files leave byte-order marks between values.
BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")
WRAPPER_KEYS = ("data", "rows", "records", "items", "examples", "documents", "texts", "train")
WRAPPER_START = re.compile(rf'\{{\s*"({"|".join(WRAPPER_KEYS)})"\s*:\s*(?=\[)', re.IGNORECASE)
LOOK_AHEAD = 256


def read_json(path: Location, column: str | None) -> Iterator[Row]:
    cursor = _Cursor(path)
    may_wrap = ".json" in [suffix.lower() for suffix in path.suffixes]
    if may_wrap and cursor.peek() and cursor.skip(WRAPPER_START):
        yield from _read_array(cursor)
        return
    while start := cursor.peek():
        if start == "[":
            yield from _read_array(cursor)
            continue
        row = cursor.decode()
        yield from _unwrap(row) if may_wrap and not cursor.peek() else [row]
        may_wrap = False


def _read_array(cursor: "_Cursor") -> Iterator[Row]:
    """Each element is a row, unless the elements are the messages of one chat."""
    chat = cursor.row([])
    cursor.advance(cursor.position + 1)
    first = True
    while (start := cursor.peek()) != "]":
        if not start:
            cause = f"{chat.place}: the array that opens here never closes."
            raise Refusal(cause, "The file seems cut short. Export it again.")
        row = cursor.decode()
        if chat.value or (first and is_message(row.value)):
            chat.value.append(row.value)
        else:
            yield row
        first = False
    cursor.advance(cursor.position + 1)
    if chat.value:
        yield chat


def _unwrap(row: Row) -> list[Row]:
    """A file's only value may hold the rows beside other keys, such as a version."""
    for key, rows in row.value.items() if isinstance(row.value, dict) else ():
        if key.lower() in WRAPPER_KEYS and isinstance(rows, list):
            return [Row(row.file, f"{key}[{index}]", value) for index, value in enumerate(rows)]
    return _transpose(row) or [row]


def _transpose(table: Row) -> list[Row]:
    """Rows from a table saved by column, as pandas and `datasets`' `to_dict` save theirs."""
    if not isinstance(table.value, dict):
        return []
    columns = {
        name: dict(enumerate(cells)) if isinstance(cells, list) else cells
        for name, cells in table.value.items()
    }
    first = next(iter(columns.values()), None)
    aligned = isinstance(first, dict) and all(
        isinstance(cells, dict) and cells.keys() == first.keys() for cells in columns.values()
    )
    if not aligned or any(
        is_message(cell) for cells in columns.values() for cell in cells.values()
    ):
        return []
    return [
        Row(table.file, f"row {index}", {name: cells[index] for name, cells in columns.items()})
        for index in first or ()
    ]


class _Cursor:
    """A position in a file's text, which holds little more than the current value in memory."""

    def __init__(self, path: Location) -> None:
        self.name, self.chunks = path.name, read_chunks(path)
        self.text, self.position, self.line = "", 0, 1

    @property
    def place(self) -> str:
        return self.row(None).place

    def row(self, value: Any) -> Row:
        return Row(self.name, f"line {self.line}", value)

    def advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def skip(self, pattern: re.Pattern[str]) -> bool:
        match = pattern.match(self.text, self.position)
        if match:
            self.advance(match.end())
        return bool(match)

    def peek(self) -> str:
        """The first character of the next value, or nothing at the end of the file."""
        self.skip(BETWEEN_VALUES)
        while len(self.text) - self.position < LOOK_AHEAD and self._read_more():
            self.skip(BETWEEN_VALUES)
        return self.text[self.position : self.position + 1]

    def decode(self) -> Row:
        value, end = self._next_value()
        if end - self.position > limits.MAX_ROW_CHARACTERS:
            raise limits.row_too_long(self.place)
        if limits.is_too_deep(value):
            raise limits.nested_too_deeply(self.place)
        row = self.row(value)
        self.advance(end)
        return row

    def _next_value(self) -> tuple[Any, int]:
        while True:
            try:
                return json.JSONDecoder().raw_decode(self.text, self.position)
            except RecursionError:
                raise limits.nested_too_deeply(self.place) from None
            except json.JSONDecodeError as error:
                cut_short = "Unterminated" in error.msg or error.pos > len(self.text) - LOOK_AHEAD
                if cut_short and len(self.text) - self.position > limits.MAX_ROW_CHARACTERS:
                    raise limits.row_too_long(self.place) from None
                if not (cut_short and self._read_more()):
                    raise self._mistake(error) from None
            except ValueError as error:
                raise Refusal(f"{self.place}: {error}", "Remove the row.") from None

    def _mistake(self, error: json.JSONDecodeError) -> Refusal:
        opened = self.line
        self.advance(error.pos)
        near = self.text[error.pos : error.pos + 40].split("\n")[0]
        within = f", in the row that starts on line {opened}" if opened != self.line else ""
        return Refusal(
            f"{self.place}: not valid JSON at {near!r}{within} ({error.msg.removesuffix(' at')}).",
            "Correct or remove it. JSON has no comments, code fences or trailing commas.",
        )

    def _read_more(self) -> bool:
        """Double what is held, so that a long value is decoded only a few times."""
        held, added = [self.text[self.position :]], 0
        for chunk in self.chunks:
            held.append(chunk)
            added += len(chunk)
            if added >= len(held[0]):
                break
        if added:
            self.text, self.position = "".join(held), 0
        return added > 0
