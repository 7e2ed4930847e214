"""Streams rows out of JSON Lines, a JSON array, or an object that wraps such an array.

The standard decoder is fed one value at a time. `datasets` loads a whole array at once, and
`ijson` rejects the NaN that Python writes. Neither can name the line of a mistake.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice

from quant_pipeline.data import limits
from quant_pipeline.data.chats import is_message
from quant_pipeline.data.decoding import CHUNK, read_chunks
from quant_pipeline.data.rows import Row
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.files import Location

# Joined files leave byte-order marks between values.
BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]+")
WRAPPER_KEYS = ("data", "rows", "records", "items", "examples", "documents", "texts", "train")
WRAPPER_START = re.compile(rf'\{{\s*"({"|".join(WRAPPER_KEYS)})"\s*:\s*(?=\[)', re.IGNORECASE)
LOOK_AHEAD = 256


def read_json(path: Location, column: str | None) -> Iterator[Row]:
    cursor = _Cursor(path)
    may_wrap = ".json" in [suffix.lower() for suffix in path.suffixes]
    while start := cursor.peek():
        if may_wrap and (wrapper := WRAPPER_START.match(cursor.text, cursor.position)):
            cursor.advance(wrapper.end())
            yield from _read_array(cursor)
            return
        if start == "[":
            yield from _read_array(cursor)
        else:
            row = cursor.decode()
            yield from _unwrap(row) if may_wrap and not cursor.peek() else [row]
        may_wrap = False


def _read_array(cursor: "_Cursor") -> Iterator[Row]:
    """Each element is a row, unless the elements are the messages of one chat."""
    chat = Row(cursor.name, f"line {cursor.line}", [])
    cursor.advance(cursor.position + 1)
    for index, start in enumerate(iter(cursor.peek, "]")):
        if not start:
            cause = f"{chat.place}: the array that opens here never closes."
            raise Refusal(cause, "The file seems cut short. Export it again.")
        row = cursor.decode()
        if chat.value or (index == 0 and is_message(row.value)):
            chat.value.append(row.value)
        else:
            yield row
    cursor.advance(cursor.position + 1)
    if chat.value:
        yield chat


def _unwrap(row: Row) -> list[Row]:
    """A file's only value may hold the rows beside other keys, or be a table saved by column."""
    columns = {}
    for key, cells in row.value.items() if isinstance(row.value, dict) else ():
        if key.lower() in WRAPPER_KEYS and isinstance(cells, list):
            return [Row(row.file, f"{key}[{index}]", value) for index, value in enumerate(cells)]
        # `datasets` saves a column as a list, and pandas by its index.
        columns[key] = dict(enumerate(cells)) if isinstance(cells, list) else cells
    first = next(iter(columns.values()), None)
    if not first or not all(
        isinstance(cells, dict)
        and cells.keys() == first.keys()
        and not any(map(is_message, cells.values()))
        for cells in columns.values()
    ):
        return [row]
    return [Row(row.file, f"row {i}", {key: columns[key][i] for key in columns}) for i in first]


class _Cursor:
    """A position in a file's text, which holds little more than the current value in memory."""

    def __init__(self, path: Location) -> None:
        self.name, self.chunks = path.name, read_chunks(path)
        self.text, self.position, self.line = "", 0, 1

    def advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def peek(self) -> str:
        """The first character of the next value, or nothing at the end of the file."""
        while True:
            if gap := BETWEEN_VALUES.match(self.text, self.position):
                self.advance(gap.end())
            if len(self.text) - self.position >= LOOK_AHEAD or not self._read_more():
                return self.text[self.position : self.position + 1]

    def decode(self) -> Row:
        place = f"{self.name}, line {self.line}"
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self.text, self.position)
                break
            except json.JSONDecodeError as error:
                cut_short = "Unterminated" in error.msg or error.pos > len(self.text) - LOOK_AHEAD
                if cut_short and len(self.text) - self.position > limits.MAX_ROW_CHARACTERS:
                    raise limits.row_too_long(place) from None
                if not (cut_short and self._read_more()):
                    raise self._mistake(error) from None
            except RecursionError:
                raise limits.nested_too_deeply(place) from None
            except ValueError as error:
                raise Refusal(f"{place}: {error}", "Remove the row.") from None
        if end - self.position > limits.MAX_ROW_CHARACTERS:
            raise limits.row_too_long(place)
        if limits.is_too_deep(value):
            raise limits.nested_too_deeply(place)
        row = Row(self.name, f"line {self.line}", value)
        self.advance(end)
        return row

    def _mistake(self, error: json.JSONDecodeError) -> Refusal:
        line = self.line + self.text.count("\n", self.position, error.pos)
        near = self.text[error.pos : error.pos + 40].split("\n")[0]
        within = f", in the row that starts on line {self.line}" if line != self.line else ""
        reason = error.msg.removesuffix(" at")
        return Refusal(
            f"{self.name}, line {line}: not valid JSON at {near!r}{within} ({reason}).",
            "Correct or remove it. JSON has no comments, code fences or trailing commas.",
        )

    def _read_more(self) -> bool:
        """Double what is held, so that a long value is decoded only a few times."""
        if added := "".join(islice(self.chunks, 1 + (len(self.text) - self.position) // CHUNK)):
            self.text, self.position = self.text[self.position :] + added, 0
        return bool(added)
