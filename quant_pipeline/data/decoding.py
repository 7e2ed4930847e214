"""Turns a file's bytes into text with plain line ends, a chunk at a time."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

from charset_normalizer import from_bytes

from quant_pipeline.data.limits import MAX_ROW_CHARACTERS, row_too_long
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.files import Location
from quant_pipeline.fs.lfs import refuse_lfs_pointer

CHUNK = 1 << 16
# By content, where fsspec goes by name: a download is often unpacked and keeps its `.gz`.
DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh9": bz2, b"\xfd7zXZ": lzma}
# The encoding is judged from this much, which is more than most runs read.
HEAD_BYTES = 4 << 20
# Left to choose among all, the library takes Windows-1252 for 1250, and short UTF-8 for UTF-16.
NARROW, WIDE = ["utf_8", "cp1252"], ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be"]
# UTF-8's accents and quotes. With one bad byte among them, the library would garble them all.
UTF8_LETTER = re.compile(b"\xc3[\xa0-\xbf]|\xe2\x80[\x90-\xa6]")
# Python's `surrogateescape` keeps each byte that it can't decode as one of these code points.
STRAY_BYTE = re.compile("[\udc80-\udcff]")
SAVE_AS_UTF8 = "Save the file as UTF-8."


def read_chunks(path: Location) -> Iterator[str]:
    """The text of a file that may be compressed, and in UTF-8, UTF-16, UTF-32 or Windows-1252."""
    line = 1
    try:
        with path.open("rb") as file:
            text = _as_text(file, path.name)
            while chunk := text.read(CHUNK):
                if stray := STRAY_BYTE.search(chunk):
                    line += chunk.count("\n", 0, stray.start())
                    cause = "the text is neither UTF-8 nor Windows-1252 throughout."
                    raise Refusal(f"{path.name}, line {line}: {cause}", SAVE_AS_UTF8)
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
    refuse_lfs_pointer(name, head := file.read(64))
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-", b"\x28\xb5\x2f\xfd")):
        cause = f"{name} is an archive, a workbook or a PDF, not text."
        raise Refusal(cause, "Unpack it, or export it as CSV or JSON Lines.")
    file.seek(0)
    for magic, codec in DECOMPRESSORS.items():
        if head.startswith(magic):
            file = codec.open(file)
    head = file.read(HEAD_BYTES)
    known = WIDE if b"\0" in head or head[:1] in b"\xfe\xff" else NARROW
    # To the end of a line, since half a character would rule UTF-8 out.
    head += file.read(CHUNK).partition(b"\n")[0] if known is NARROW else b""
    if known is NARROW and UTF8_LETTER.search(head):
        known = ["utf_8"]
    match = from_bytes(head, cp_isolation=known, preemptive_behaviour=False).best()
    file.seek(0)
    encoding = match.encoding if match else "utf_8"
    return io.TextIOWrapper(file, encoding.replace("utf_8", "utf_8_sig"), "surrogateescape")
