"""Streams rows out of CSV and TSV files.

The separator is chosen from the header line alone. `csv.Sniffer` and `clevercsv` judge by the
whole table, so commas in prose mislead them, and neither can skip a title above the header.
"""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice, product
from typing import NamedTuple

from quant_pipeline.data.columns import KNOWN_COLUMNS
from quant_pipeline.data.decoding import read_lines
from quant_pipeline.data.limits import MAX_ROW_CHARACTERS, row_too_long
from quant_pipeline.data.rows import Row, normalize_name
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.files import Location

SEPARATORS = (",", ";", "\t", "|")
# A table of one column has no separator, so its commas are text whether or not they are quoted.
NO_SEPARATOR = "\x1f"
HEAD_LINES = 30
MAX_HEADER_CHARACTERS = 100_000


class Header(NamedTuple):
    line: int
    names: list[str]
    separator: str


def read_table(path: Location, column: str | None) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = read_lines(path)
    head = list(islice(lines, HEAD_LINES))
    if not "".join(head).strip():
        return
    text_columns = KNOWN_COLUMNS | ({normalize_name(column)} if column else set())
    header_line, names, separator = _find_header(head, text_columns, path.name)
    if duplicates := [
        name for name in names if names.count(name) > 1 and normalize_name(name) in text_columns
    ]:
        cause = f"{path.name}, line {header_line}: two columns are named {duplicates[0]!r}."
        raise Refusal(cause, "Rename one of them.")
    reader = csv.reader(
        chain(head[header_line:], lines),
        delimiter=separator,
        # A leading space is part of the text, unless the header is written with one too.
        skipinitialspace=head[header_line - 1].partition(separator)[2].startswith(" "),
        strict=True,
    )
    line = header_line + 1
    try:
        for cells in reader:
            row = Row(path.name, f"line {line}", dict(zip(names, cells, strict=False)))
            if any(cell.strip() for cell in cells[len(names) :]):
                cause = f"the row has {len(cells)} fields, but the header has {len(names)}."
                fix = f"Put text that holds a {separator!r} in double quotes."
                raise Refusal(f"{row.place}: {cause}", fix)
            yield row
            line = header_line + 1 + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise row_too_long(f"{path.name}, line {line}") from None
        cause = f"{path.name}, line {line}: a quoted field doesn't end where it should."
        fix = 'Put the whole field in double quotes, and write each " inside it as "".'
        raise Refusal(cause, fix) from None


def _find_header(head: list[str], text_columns: frozenset[str], name: str) -> Header:
    """Find the header: the widest row of labels, preferring one that names a text column.

    Titles and export details above the table are narrower, or name no such column.
    """
    first = next(line for line, text in enumerate(head, 1) if text.strip())
    candidates: list[tuple[tuple[bool, int, bool], Header]] = []
    for (line, text), separator in product(enumerate(head, 1), SEPARATORS):
        if len(text) > MAX_HEADER_CHARACTERS:
            continue
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
        names = [cell.strip() for cell in cells]
        separator = separator if len(names) > 1 else NO_SEPARATOR
        width, known = (
            sum(map(bool, names)),
            not text_columns.isdisjoint(map(normalize_name, names)),
        )
        labels = width > 0 and all(map(_is_label, names))
        titled = all(separator not in title.strip().strip(separator) for title in head[: line - 1])
        # The first row may be a header if it has a known name, even if its other cells are long, as
        # a survey's questions are. A later row must consist of labels. Without a known name it must
        # also have several columns and only titles above it, or a short row of data would qualify.
        if (known or labels) if line == first else labels and (known or (titled and width > 1)):
            touches_data = bool("".join(head[line : line + 1]).strip(separator + " \n"))
            candidates.append(((known, width, touches_data), Header(line, names, separator)))
    if not candidates:
        cause = f"{name}, line {first}: found no row of column names."
        raise Refusal(cause, "Add a header that names the text column `text`.")
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _is_label(cell: str) -> bool:
    return len(cell) <= 64 and len(cell.split()) <= 4 and not re.fullmatch(r"[-+\d.,]+", cell)
