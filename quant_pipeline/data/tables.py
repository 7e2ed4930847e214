"""Streams rows out of CSV and TSV files, finding the separator and the header on the way."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from quant_pipeline.data.columns import KNOWN_COLUMNS, fold
from quant_pipeline.data.decoding import read_lines
from quant_pipeline.data.limits import MAX_ROW_CHARACTERS, row_too_long
from quant_pipeline.data.rows import Row
from quant_pipeline.errors import Refusal
from quant_pipeline.store.files import Location

SEPARATORS = (",", ";", "\t", "|")
# A table of one column has no separator, so its commas are text whether or not they are quoted.
NO_SEPARATOR = "\x1f"
HEAD_LINES = 30


@dataclass(frozen=True)
class Header:
    index: int
    names: list[str]
    separator: str
    # Whether each separator is followed by a space.
    spaced: bool


def read_table(path: Location, column: str | None) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = read_lines(path)
    head = list(islice(lines, HEAD_LINES))
    if not "".join(head).strip():
        return
    wanted = KNOWN_COLUMNS | ({fold(column)} if column else set())
    header = _find_header(head, wanted, path.name)
    names, body = header.names, head[header.index + 1 :]
    if twice := [name for name in names if names.count(name) > 1 and fold(name) in wanted]:
        cause = f"{path.name}, line {header.index + 1}: two columns are named {twice[0]!r}."
        raise Refusal(cause, "Rename one of them.")

    for line, cells in _records(chain(body, lines), header, _quoting(body, header), path.name):
        row = Row(path.name, f"line {line}", dict(zip(names, cells, strict=False)))
        if any(cell.strip() for cell in cells[len(names) :]):
            raise Refusal(
                f"{row.place}: the row has {len(cells)} fields, but the header has {len(names)}.",
                f"Put text that holds a {header.separator!r} in double quotes.",
            )
        yield row


def _records(
    lines: Iterable[str], header: Header, quoting: Any, name: str
) -> Iterator[tuple[int, list[str]]]:
    """Each record, with the line that it starts on."""
    reader = csv.reader(
        lines,
        delimiter=header.separator,
        skipinitialspace=header.spaced,
        quoting=quoting,
        strict=True,
    )
    line = first = header.index + 2
    try:
        for cells in reader:
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise row_too_long(f"{name}, line {line}") from None
        raise Refusal(
            f"{name}, line {line}: a quoted field doesn't end where it should.",
            'Close the quote, and write each " inside a quoted field as "".',
        ) from None


def _quoting(body: list[str], header: Header) -> int:
    """Many TSV files never quote, so a line of dialogue there may start with a bare quote."""
    if header.separator not in ("\t", NO_SEPARATOR):
        return csv.QUOTE_MINIMAL
    cells = (cell for line in body for cell in line.rstrip("\n").split(header.separator))
    bare = any(re.match(r'"([^"]|"")*"[^"]', cell) for cell in cells)
    return csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL


def _find_header(head: list[str], wanted: frozenset[str], name: str) -> Header:
    """The widest row of labels, by preference one that names a column of text.

    Titles and export details above the table are narrower, or name no such column.
    """
    candidates = [
        header
        for index, line in enumerate(head)
        for separator in SEPARATORS
        if (header := _as_header(index, line, separator))
    ]
    if known := [h for h in candidates if wanted.intersection(map(fold, h.names))]:
        return max(known, key=_width)
    # With no known name to go by, a short row of data looks like a header too.
    first = next(index for index, line in enumerate(head) if line.strip())
    if on_top := [h for h in candidates if h.index == first or _follows_title(head, h)]:
        return max(on_top, key=_width)
    raise Refusal(
        f"{name}, line {first + 1}: found no row of column names.",
        "Add a header that names the text column `text`.",
    )


def _as_header(index: int, line: str, separator: str) -> Header | None:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return None
    names = [cell.strip() for cell in cells]
    if not any(names) or not all(_is_label(name) for name in names):
        return None
    spaced = line.count(separator + " ") >= len(names) - 1 > 0
    return Header(index, names, separator if len(names) > 1 else NO_SEPARATOR, spaced)


def _is_label(cell: str) -> bool:
    return len(cell) <= 64 and len(cell.split()) <= 4 and not re.fullmatch(r"[-+\d.,]+", cell)


def _width(header: Header) -> int:
    return sum(map(bool, header.names))


def _follows_title(head: list[str], header: Header) -> bool:
    above = [line.strip().strip(header.separator) for line in head[: header.index]]
    return _width(header) > 1 and all(header.separator not in line for line in above)
