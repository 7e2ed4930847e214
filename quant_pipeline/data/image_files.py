"""Finds and reads the images that a row contains or names. It never downloads from a web URL."""

import base64
import binascii
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from quant_pipeline.data.chats import CONTENT_KEYS, unpack
from quant_pipeline.data.media import SPELLINGS, messages_in, parts_of
from quant_pipeline.data.rows import normalize_name
from quant_pipeline.fs.files import Location

MAX_IMAGE_BYTES = 64 << 20
# LLaVA's placeholder, which marks where an image from the row's image column belongs.
PLACEHOLDER = "<image>"
_IMAGE_KEYS = {spelling for spelling, kind in SPELLINGS.items() if kind == "images"}
# The keys under which a content part or a cell may hold the image. The first filled one is used.
_WITHIN = ("bytes", "data", "base64", *sorted(_IMAGE_KEYS), "source", "path", "url")
_BASE64 = re.compile(r"(?:data:[^,]*;base64,)?([A-Za-z0-9+/\s]{64,}=*)\s*")


class Unusable(Exception):
    """A row's images can't be used. The row's text is still used."""

    def __init__(self, reason: str, detail: str = "") -> None:
        """The reason is published. Only the terminal shows the detail, which may name a file."""
        super().__init__(reason)
        self.reason, self.detail = reason, detail


def image_references(row: Any) -> list[tuple[int | None, Any]]:
    """Return (message index, image reference) pairs. The index is None if it is not known."""
    columns, found = list(_under_image_keys(row)), []
    for number, message in enumerate(messages_in(row)):
        references = list(_under_image_keys(message))
        parts = [
            part for part in parts_of(message) if normalize_name(part.get("type")) in _IMAGE_KEYS
        ]
        texts = [cell for key, cell in message.items() if normalize_name(key) in CONTENT_KEYS]
        references += filter(None, map(_reference, parts))
        placeholders = sum(not _reference(part) for part in parts) + str(texts).count(PLACEHOLDER)
        references, columns = references + columns[:placeholders], columns[placeholders:]
        found += [(number, reference) for reference in references]
    return [*((None, reference) for reference in columns), *found]


def read_image(reference: Any, folder: Location | None) -> bytes:
    if isinstance(image := locate_image(reference, folder), bytes):
        return image
    try:
        if not image.is_file():
            raise Unusable("there is no file for an image", str(image))
        if image.stat().st_size > MAX_IMAGE_BYTES:
            raise Unusable(f"an image is over {MAX_IMAGE_BYTES >> 20} MB", str(image))
        return image.read_bytes()
    except (OSError, ValueError):
        raise Unusable("an image's file can't be read", str(image)) from None


def locate_image(reference: Any, folder: Location | None) -> bytes | Location:
    """Return the image's bytes if the row contains them, or else the file that the row names.

    `folder` is that of the data file. A hub data set has none, and so can't name paths.
    """
    if isinstance(reference, bytes):
        return reference
    if not isinstance(reference, str):
        raise Unusable("an image is neither a path, a data URL nor bytes")
    encoded = _BASE64.fullmatch(reference)
    if encoded and (reference.startswith("data:") or len(reference) > 255):
        try:
            return base64.b64decode(encoded[1])
        except binascii.Error:
            raise Unusable("an image's base64 is damaged") from None
    name = reference.removeprefix("file://").replace("\\", "/")
    if re.match(r"\w{2,}:|//", name):
        raise Unusable("an image is a URL, which is never fetched")
    leaves_folder = name.startswith("/") or ".." in PurePosixPath(name).parts
    if folder is None or (leaves_folder and not isinstance(folder, Path)):
        raise Unusable("an image is a path outside the data set")
    return folder / name


def _under_image_keys(record: Any) -> Iterator[Any]:
    for key, cell in record.items() if isinstance(record, dict) else ():
        if normalize_name(key) in _IMAGE_KEYS:
            value = unpack(cell)
            yield from filter(None, map(_reference, value if isinstance(value, list) else [value]))


def _reference(value: Any) -> Any:
    if not isinstance(value, dict):
        return value.strip() if isinstance(value, str) else value
    fields = {normalize_name(key): cell for key, cell in value.items()}
    return next(filter(None, (_reference(fields.get(key)) for key in _WITHIN)), None)
