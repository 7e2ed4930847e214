"""Turns a file's bytes into text with plain line ends, a chunk at a time.

UTF-8 is told from Windows-1252 by its bytes. `charset_normalizer` takes English UTF-8 with one
bad byte for Windows-1252, and can't see an accent that comes after the head it was shown.
"""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

from quant_pipeline.data.limits import MAX_ROW_CHARACTERS, row_too_long
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.files import Location
from quant_pipeline.fs.lfs import refuse_lfs_pointer

CHUNK = 1 << 16
# By content, where fsspec goes by name: a download is often unpacked and keeps its `.gz`.
DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh9": bz2, b"\xfd7zXZ": lzma}
# Python's `surrogateescape` keeps each byte that isn't UTF-8 as one of these code points.
STRAY_BYTE = re.compile("[\udc80-\udcff]")
UTF8_CHARACTER = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has its accents one or two at a time. Whole words of them mean another code page.
OTHER_CODE_PAGE = re.compile("[\udc80-\udcff]{5}|[\udc81\udc8d\udc8f\udc90\udc9d]")
NOT_WESTERN = "is neither UTF-8 nor Windows-1252"
SAVE_AS_UTF8 = "Save the file as UTF-8."


def read_chunks(path: Location) -> Iterator[str]:
    """The text of a file that may be compressed, and in UTF-8, UTF-16, UTF-32 or Windows-1252."""
    line, western = 1, None
    try:
        with path.open("rb") as file:
            text = _as_text(file, path.name)
            while chunk := text.read(CHUNK):
                if western is None and not chunk.isascii():
                    western = len(STRAY_BYTE.findall(chunk)) > len(UTF8_CHARACTER.findall(chunk))
                if doubt := (OTHER_CODE_PAGE if western else STRAY_BYTE).search(chunk):
                    line += chunk.count("\n", 0, doubt.start())
                    fault = NOT_WESTERN if western else "mixes UTF-8 with other bytes"
                    raise Refusal(f"{path.name}, line {line}: the text {fault}.", SAVE_AS_UTF8)
                if western:
                    chunk = chunk.encode("utf-8", "surrogateescape").decode("cp1252", "replace")
                yield chunk
                line += chunk.count("\n")
    except UnicodeError as error:
        cause = f"{path.name}, after line {line}: the file is not valid {text.encoding}."
        raise Refusal(cause, SAVE_AS_UTF8) from error
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        cause = f"{path.name} is a damaged or unfinished archive: {error}."
        raise Refusal(cause, "Copy or compress it again.") from error


def read_lines(path: Location) -> Iterator[str]:
    """Lines with their ends. Only CR and LF end one, unlike in `str.splitlines`."""
    number, rest = 1, ""
    for chunk in read_chunks(path):
        *lines, rest = (rest + chunk).split("\n")
        yield from (line + "\n" for line in lines)
        number += len(lines)
        if len(rest) > MAX_ROW_CHARACTERS:
            raise row_too_long(f"{path.name}, line {number}")
    if rest:
        yield rest


def _as_text(file: IO[bytes], name: str) -> io.TextIOWrapper:
    refuse_lfs_pointer(name, head := _head(file))
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-", b"\x28\xb5\x2f\xfd")):
        cause = f"{name} is an archive, a workbook or a PDF, not text."
        raise Refusal(cause, "Unpack it, or export it as CSV or JSON Lines.")
    for magic, codec in DECOMPRESSORS.items():
        if head.startswith(magic):
            file = codec.open(file)
    encoding: str = json.detect_encoding(head := _head(file))
    # That knows UTF-16 without a mark only if its first character is Latin.
    for zeros, order in ((head[1::2], "utf-16-le"), (head[::2], "utf-16-be")):
        if encoding == "utf-8" and zeros.count(0) > len(zeros) / 4:
            encoding = order
    errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
    return io.TextIOWrapper(file, encoding, errors)


def _head(file: IO[bytes]) -> bytes:
    head = file.read(256)
    file.seek(0)
    return head
