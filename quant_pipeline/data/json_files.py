"""Streams rows out of JSON Lines with `json`, and out of any other JSON with `ijson`."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import ijson

from quant_pipeline.data import limits
from quant_pipeline.data.chats import is_message
from quant_pipeline.data.decoding import CHUNK, read_chunks, read_lines
from quant_pipeline.data.rows import Row
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.files import Location

# Concatenated files leave a byte-order mark at the start of a line, and DOS ends a file with ^Z.
FILE_MARKS = "\ufeff\x1a"
# An array, or an object whose first line doesn't close it, as `jq` prints one.
DOCUMENT_START = re.compile(r"\s*(\[|\{.*+(?<![}\s])(?<!\},)\n)")
# A string can't contain a line end, so in valid JSON this occurs only between top-level objects.
NEXT_OBJECT = re.compile(rf"\}}[ \t]*\n[\s{FILE_MARKS}]*\{{")
WRAPPER_KEYS = ("data", "rows", "records", "items", "examples", "documents", "texts", "train")
ESCAPE = re.compile(r"\\.")
# Python's `json` writes these, and `ijson` rejects them.
NOT_FINITE = re.compile(r"(NaN|-?Infinity)(?=[\s\]}]*+,?$)")


class Event(NamedTuple):
    """One of `ijson`'s events, with the line and the character offset at which it occurred."""

    kind: str
    value: Any
    line: int
    offset: int


def read_json(path: Location, column: str | None) -> Iterator[Row]:
    is_document = ".json" in [suffix.lower() for suffix in path.suffixes]
    if is_document or DOCUMENT_START.match(next(read_chunks(path), "")):
        return _read_document(path, may_wrap=is_document)
    return _read_json_lines(path)


def _read_json_lines(path: Location) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path), 1):
        if not (text := line.strip().strip(FILE_MARKS).removesuffix(",")):
            continue
        place = f"{path.name}, line {number}"
        try:
            value = json.loads(text)
        except json.JSONDecodeError as error:
            raise _not_json(place, text[error.pos :] or text[-40:]) from None
        except RecursionError:
            raise limits.nested_too_deeply(place) from None
        except ValueError as error:
            raise Refusal(f"{place}: {error}", "Remove the row.") from None
        if limits.is_too_deep(value):
            raise limits.nested_too_deeply(place)
        yield Row(path.name, f"line {number}", value)


def _read_document(path: Location, may_wrap: bool) -> Iterator[Row]:
    """Yield each top-level value as a row, or as several rows if it is an array.

    With `may_wrap`, a file's only object may also be a wrapper around the rows; see `_unwrap`.
    """
    events = _parse(path)
    start = list(islice(events, 3))
    kinds = [event.kind for event in start]
    opens_with_array = may_wrap and kinds == ["start_map", "map_key", "start_array"]
    if opens_with_array and start[1].value.lower() in WRAPPER_KEYS and not _has_many_objects(path):
        yield from _read_array(path.name, start[2], events)
        return
    events = chain(start, events)
    event = next(events, None)
    while event:
        if event.kind == "start_array":
            yield from _read_array(path.name, event, events)
            event = next(events, None)
        else:
            row, event = _build_row(path.name, event, events), next(events, None)
            yield from _unwrap(row) if may_wrap and not event else [row]
        may_wrap = False


def _has_many_objects(path: Location) -> bool:
    """Return whether another top-level object follows the first, within the length of a row."""
    chunks = islice(read_chunks(path), limits.MAX_ROW_CHARACTERS // CHUNK + 2)
    return any(NEXT_OBJECT.search("".join(pair)) for pair in pairwise(chain([""], chunks)))


def _read_array(name: str, start: Event, events: Iterator[Event]) -> Iterator[Row]:
    """Yield each element as a row, unless the elements are the messages of one chat."""
    chat = Row(name, f"line {start.line}", [])
    for index, event in enumerate(events):
        if event.kind == "end_array":
            break
        row = _build_row(name, event, events)
        if not (chat.value or (index == 0 and is_message(row.value))):
            yield row
        elif event.offset - start.offset > limits.MAX_ROW_CHARACTERS:
            raise limits.row_too_long(chat.place)
        else:
            chat.value.append(row.value)
    if chat.value:
        yield chat


def _build_row(name: str, start: Event, events: Iterator[Event]) -> Row:
    """Consume the events of the one value that begins with `start`."""
    builder, depth, position = ijson.ObjectBuilder(), 0, f"line {start.line}"
    for event in chain([start], events):
        builder.event(event.kind, event.value)
        depth += event.kind.startswith("start_") - event.kind.startswith("end_")
        if depth > limits.MAX_NESTING:
            raise limits.nested_too_deeply(f"{name}, {position}")
        if event.offset - start.offset > limits.MAX_ROW_CHARACTERS:
            raise limits.row_too_long(f"{name}, {position}")
        if not depth:
            break
    return Row(name, position, builder.value)


def _parse(path: Location) -> Iterator[Event]:
    """Feed `ijson` up to one comma or line end at a time, because it reports no line numbers."""
    parsed = ijson.sendable_list()
    # The C backend corrupts a string that holds half of a surrogate pair.
    parser = ijson.get_backend("python").basic_parse_coro(
        parsed, multiple_values=True, use_float=True
    )
    text, line, offset, in_string, has_values = "", 1, 0, False, False
    try:
        for piece in chain(read_lines(path, ",\n"), ["\n"]):
            text += piece
            in_string ^= ESCAPE.sub("", piece).count('"') % 2 == 1
            if len(text) > limits.MAX_ROW_CHARACTERS:
                raise limits.row_too_long(f"{path.name}, line {line}")
            if in_string and piece.endswith("\n"):
                raise _not_json(f"{path.name}, line {line}", text)
            if not in_string:
                parser.send(NOT_FINITE.sub("null", text.lstrip(FILE_MARKS) or " ").encode())
                yield from (Event(kind, value, line, offset) for kind, value in parsed)
                has_values |= bool(parsed)
                parsed.clear()
                text, line, offset = "", line + text.count("\n"), offset + len(text)
    except (ijson.JSONError, ValueError):
        raise _not_json(f"{path.name}, line {line}", text) from None
    finally:
        # Closing fails in the middle of a value, which is also where a caller stops reading.
        is_complete = False
        with suppress(ijson.JSONError):
            parser.close()
            is_complete = True
    if has_values and not is_complete:
        cause = f"{path.name}, line {line - 1}: the file ends inside an array or an object."
        raise Refusal(cause, "It seems to be truncated. Export it again.")


def _unwrap(row: Row) -> list[Row]:
    """Return the rows in a file's only value: under a key such as `data`, or stored by column."""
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


def _not_json(place: str, text: str) -> Refusal:
    return Refusal(
        f"{place}: not valid JSON at {text.strip()[:40]!r}.",
        "Check the quotes and commas there. JSON has no comments, code fences or trailing commas.",
    )
