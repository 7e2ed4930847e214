"""Identifies the image files that a source's rows name, for the data set's cache key."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from quant_pipeline.data.columns import Content
from quant_pipeline.data.documents import Document, Tally, read_documents
from quant_pipeline.data.image_files import Unusable, image_references, locate_image
from quant_pipeline.data.parts import part_sizes
from quant_pipeline.data.prefixes import Prefixes
from quant_pipeline.data.rows import Row
from quant_pipeline.data.sources import MAX_HASHED_BYTES, Files
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.digests import file_digest, value_digest
from quant_pipeline.fs.files import Location, file_state

# A run reads only the start of a corpus, and the cache key must be computed without a tokenizer. A
# word is at least one token, so the key covers this many words for each token that the run needs.
# The margin allows for rows that the run skips.
MARGIN = 8
# The key always covers at least this many rows.
MIN_ROWS = 2000


def named_images(source: Files, column: str | None, samples: int, length: int) -> list[str]:
    """Return a version for each image file that a run might read.

    Local files are hashed until `MAX_HASHED_BYTES` is reached. The rest are identified by size and
    modification time, or on S3 by ETag.
    """
    versions, hashed = [], 0
    for file in _named_files(source, column, sum(part_sizes(samples).values()), length):
        try:
            hashed += (state := file_state(file)).size
            by_content = isinstance(file, Path) and file.is_file() and hashed <= MAX_HASHED_BYTES
            versions.append(file_digest(file) if by_content else state.stamp)
        except (OSError, ValueError):
            versions.append("unreadable")
    return versions


def _named_files(source: Files, column: str | None, sequences: int, length: int) -> list[Location]:
    files: dict[Location, None] = {}

    def note_images(row: Row, content: Content, document: Document) -> Document:
        references = [reference for _, reference in image_references(row.value)]
        for reference in references:
            with suppress(Unusable):
                if not isinstance(image := locate_image(reference, row.folder), bytes):
                    files[image] = None
        # The same text with other images is another document.
        images = value_digest([*map(str, references)]).encode()
        return replace(document, fingerprint=document.fingerprint + images)

    tally, prefixes, words = Tally(source.name), Prefixes(), 0
    rows = source.rows(column)
    documents = read_documents(rows, lambda _: None, tally, set(), column, False, note_images)
    # The run refuses a broken row itself, if it reads that far.
    with suppress(Refusal):
        for document in documents:
            opening = replace(document, text=document.text[: 16 * length])
            new_words = opening.text[len(prefixes.add(opening)) :].split(maxsplit=length)
            words += min(max(len(document.tokens.ids if document.tokens else new_words), 1), length)
            if words >= MARGIN * sequences * length and tally.rows_read >= MIN_ROWS:
                break
    return list(files)
