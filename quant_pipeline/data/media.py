"""Detects images, video and audio in a row."""

from collections.abc import Iterator
from typing import Any

from quant_pipeline.data.chats import CONTENT_KEYS, is_message, unpack
from quant_pipeline.data.rows import normalize_name

KINDS = {"image": "images", "video": "video", "audio": "audio"}
# The names for media as a column, a key of a message or content part, or a part's type. Examples
# are OpenAI's `image_url` and `input_audio`, LLaVA's `image`, and Ollama's `images`.
SPELLINGS = {
    spelling.format(word): kind
    for word, kind in KINDS.items()
    for spelling in ("{}", "{}s", "{}_url", "{}_path", "input_{}")
}


def media_in(row: Any) -> set[str]:
    """Return the kinds of media that a row holds, in its columns or within its messages."""
    names = _filled_keys(row)
    for message in messages_in(row):
        names += _filled_keys(message)
        for part in parts_of(message):
            names += [*_filled_keys(part), normalize_name(part.get("type"))]
    return {SPELLINGS[name] for name in names if name in SPELLINGS}


def _filled_keys(record: Any) -> list[str]:
    # Arrow gives every record every key, with null where it had none.
    cells = record.items() if isinstance(record, dict) else ()
    return [
        normalize_name(key)
        for key, cell in cells
        if normalize_name(key) in SPELLINGS and unpack(cell)
    ]


def messages_in(cell: Any) -> Iterator[dict[str, Any]]:
    if is_message(value := unpack(cell)):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from messages_in(inner)


def parts_of(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a message's content parts, including those nested in a tool result."""
    for content in (cell for key, cell in record.items() if normalize_name(key) in CONTENT_KEYS):
        for part in content if isinstance(content, list) else [content]:
            if isinstance(part, dict):
                yield part
                yield from parts_of(part)
