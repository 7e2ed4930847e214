"""Streams rows out of CSV and TSV files, finding the separator and the header on the way."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from quant_pipeline.data.columns import KNOWN_COLUMNS
from quant_pipeline.data.decoding import read_lines
from quant_pipeline.data.limits import MAX_ROW_CHARACTERS, row_too_long
from quant_pipeline.data.rows import Row, fold
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.files import Location

SEPARATORS = (",", ";", "\t", "|")
# A table of one column has no separator, so its commas are text whether or not they are quoted.
NO_SEPARATOR = "\x1f"
HEAD_LINES = 30
MAX_HEADER_CHARACTERS = 100_000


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
    first = next(index for index, line in enumerate(head) if line.strip())
    short = [index for index, line in enumerate(head) if len(line) <= MAX_HEADER_CHARACTERS]
    rows = [_split(head, index, separator) for index in short for separator in SEPARATORS]
    labels = [row for row in rows if _width(row) and all(map(_is_label, row.names))]
    # A survey's header holds whole questions, so the first row needn't look like labels.
    known = [
        row
        for row in rows
        if wanted.intersection(map(fold, row.names)) and (row in labels or row.index == first)
    ]
    # With no known name to go by, a short row of data looks like a header too.
    on_top = [row for row in labels if row.index == first or _follows_title(head, row)]
    if candidates := known or on_top:
        return max(candidates, key=lambda row: (_width(row), _touches_data(head, row)))
    raise Refusal(
        f"{name}, line {first + 1}: found no row of column names.",
        "Add a header that names the text column `text`.",
    )


def _split(head: list[str], index: int, separator: str) -> Header:
    """One line, read as if it were the header."""
    cells = next(csv.reader([head[index]], delimiter=separator, skipinitialspace=True), [])
    if len(cells) < 2:
        return Header(index, [cell.strip() for cell in cells], NO_SEPARATOR, spaced=False)
    spaced = all(
        line.count(separator + " ") >= len(cells) - 1 and line.partition(separator)[2][:1] == " "
        for line in head[index : index + 2]
    )
    return Header(index, [cell.strip() for cell in cells], separator, spaced)


def _touches_data(head: list[str], header: Header) -> bool:
    return any(line.strip(header.separator + " \n") for line in head[header.index + 1 :][:1])


def _is_label(cell: str) -> bool:
    return len(cell) <= 64 and len(cell.split()) <= 4 and not re.fullmatch(r"[-+\d.,]+", cell)


def _width(header: Header) -> int:
    return sum(map(bool, header.names))


def _follows_title(head: list[str], header: Header) -> bool:
    above = [line.strip().strip(header.separator) for line in head[: header.index]]
    return _width(header) > 1 and all(header.separator not in line for line in above)
