"""Turns a file's bytes into text with plain line ends, a chunk at a time."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from quant_pipeline.data.limits import MAX_ROW_CHARACTERS, row_too_long
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.files import Location
from quant_pipeline.fs.lfs import refuse_lfs_pointer

CHUNK = 1 << 16
DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Python's `surrogateescape` keeps each byte that isn't UTF-8 as one of these code points.
STRAY_BYTE = re.compile("[\udc80-\udcff]")
UTF8_CHARACTER = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has its accents one or two at a time. Whole words of them mean another code page.
OTHER_CODE_PAGE = re.compile("[\udc80-\udcff]{5}|[\udc81\udc8d\udc8f\udc90\udc9d]")
SAVE_AS_UTF8 = "Save the file as UTF-8."


def read_chunks(path: Location) -> Iterator[str]:
    """The text of a file that may be compressed, and in UTF-8, UTF-16, UTF-32 or Windows-1252."""
    line, western = 1, None
    try:
        with _open_bytes(path) as binary:
            encoding = _wide_encoding(binary.read(256))
            binary.seek(0)
            errors = "strict" if encoding else "surrogateescape"
            text = io.TextIOWrapper(binary, encoding or "utf-8-sig", errors)
            while chunk := text.read(CHUNK):
                if not encoding and not chunk.isascii():
                    if western is None:
                        strays = len(STRAY_BYTE.findall(chunk))
                        western = strays > len(UTF8_CHARACTER.findall(chunk))
                    chunk = _settle_stray_bytes(chunk, western, path.name, line)
                yield chunk
                line += chunk.count("\n")
    except UnicodeError as error:
        cause = f"{path.name}, after line {line}: the file is not valid {encoding}."
        raise Refusal(cause, SAVE_AS_UTF8) from error
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        cause = f"{path.name} is a damaged or unfinished archive: {error}."
        raise Refusal(cause, "Copy or compress it again.") from error


def read_lines(path: Location) -> Iterator[str]:
    """Lines with their ends. Only CR and LF end one, unlike in `str.splitlines`."""
    pending: list[str] = []
    number = size = 0
    for chunk in read_chunks(path):
        *finished, rest = chunk.split("\n")
        for end in finished:
            yield "".join([*pending, end, "\n"])
            pending, size, number = [], 0, number + 1
        pending.append(rest)
        size += len(rest)
        if size > MAX_ROW_CHARACTERS:
            raise row_too_long(f"{path.name}, line {number + 1}")
    if size:
        yield "".join(pending)


@contextmanager
def _open_bytes(path: Location) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        head = file.read(64)
        file.seek(0)
        refuse_lfs_pointer(path.name, head)
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-", b"\x28\xb5\x2f\xfd")):
            raise Refusal(
                f"{path.name} is an archive, a workbook or a PDF, not text.",
                "Unpack it, or export it as CSV or JSON Lines.",
            )
        opener = next((o for magic, o in DECOMPRESSORS.items() if head.startswith(magic)), None)
        yield opener(file) if opener else file


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero in every other byte.
    for zeros, encoding in ((head[1::2], "utf-16-le"), (head[0::2], "utf-16-be")):
        if zeros.count(0) > len(zeros) / 4:
            return encoding
    return None


def _settle_stray_bytes(chunk: str, western: bool, name: str, first_line: int) -> str:
    if doubt := (OTHER_CODE_PAGE if western else STRAY_BYTE).search(chunk):
        line = first_line + chunk.count("\n", 0, doubt.start())
        cause = "is neither UTF-8 nor Windows-1252" if western else "mixes UTF-8 with other bytes"
        raise Refusal(f"{name}, line {line}: the text {cause}.", SAVE_AS_UTF8)
    if western:
        return chunk.encode("utf-8", "surrogateescape").decode("cp1252", "replace")
    return chunk
