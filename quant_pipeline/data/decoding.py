"""Reads a user's text file as UTF-8, a chunk at a time, and refuses any other encoding."""

import gzip
import lzma
import re
import zlib
from collections.abc import Iterator

from fsspec.core import OpenFile
from upath import UPath

from quant_pipeline.data.limits import MAX_ROW_CHARACTERS, row_too_long
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.files import Location
from quant_pipeline.fs.lfs import refuse_lfs_pointer

CHUNK = 1 << 16
# `surrogateescape` keeps each invalid byte as one of these code points, so its line can be named.
# ISO-2022 has only bytes that are valid in UTF-8, and switches alphabets with ESC $.
NOT_UTF8 = re.compile("[\udc80-\udcff]|\x1b\\$[@AB()]")
CONTROL_CHARACTER = re.compile("[\0-\x08]")
SAVE_AS_UTF8 = (
    "Save the file as UTF-8. If it is a workbook, export it as CSV, and if it is compressed, "
    "end its name with .gz, .bz2 or .xz."
)


def read_chunks(path: Location) -> Iterator[str]:
    """Yield the text with LF line ends. The file's suffix says whether it is compressed."""
    source, line = UPath(path), 1
    try:
        # `fsspec.open` builds the same object, but gives `*` and `::` in a file's name a meaning.
        with OpenFile(
            source.fs, source.path, "rt", "infer", encoding="utf-8-sig", errors="surrogateescape"
        ) as file:
            chunk = file.read(CHUNK)
            _refuse_wrong_start(path.name, chunk)
            while chunk:
                if invalid := NOT_UTF8.search(chunk):
                    line += chunk.count("\n", 0, invalid.start())
                    raise Refusal(f"{path.name}, line {line}: this is not UTF-8.", SAVE_AS_UTF8)
                yield chunk
                line += chunk.count("\n")
                chunk = file.read(CHUNK)
    except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        # bz2 has no error class of its own. Any other OSError is about the disk or S3.
        is_about_content = isinstance(error, gzip.BadGzipFile) or "Invalid data" in str(error)
        if isinstance(error, OSError) and not is_about_content:
            raise
        cause = f"{path.name} is a damaged or unfinished archive: {error}."
        fix = f"Copy it again. If it is already unpacked, remove {path.suffix} from its name."
        raise Refusal(cause, fix) from error


def read_lines(path: Location, separators: str = "\n") -> Iterator[str]:
    """Yield the text in pieces that each end with one of `separators`, except perhaps the last."""
    piece = re.compile(f"[^{separators}]*+[{separators}]")
    number, rest = 1, ""
    for chunk in read_chunks(path):
        if end := max(map(chunk.rfind, separators)) + 1:
            yield from piece.findall(rest + chunk[:end])
            rest = ""
        number, rest = number + chunk.count("\n"), rest + chunk[end:]
        if len(rest) > MAX_ROW_CHARACTERS:
            raise row_too_long(f"{path.name}, line {number}")
    if rest:
        yield rest


def _refuse_wrong_start(name: str, start: str) -> None:
    refuse_lfs_pointer(name, start.encode(errors="replace"))
    # UTF-16 and UTF-32 without a byte-order mark can be valid UTF-8, but then every line has a NUL.
    if len(CONTROL_CHARACTER.findall(start)) >= max(1, start.count("\n")):
        cause = f"{name} is not UTF-8 text: it is full of NUL or control bytes, as UTF-16 is."
        raise Refusal(cause, SAVE_AS_UTF8)
