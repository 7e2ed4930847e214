"""Chats with images, rendered by the model's own processor and packed into whole sequences."""

import hashlib
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

from quant_pipeline.data.chats import Chat
from quant_pipeline.data.columns import Content
from quant_pipeline.data.documents import Document
from quant_pipeline.data.image_files import PLACEHOLDER, Unusable, image_references, read_image
from quant_pipeline.data.media import messages_in
from quant_pipeline.data.packing import Bundle
from quant_pipeline.data.rows import Row
from quant_pipeline.models.images import REDUCTIONS, Illustrated, Processor, open_image

# The most of a sequence that one chat's images may take. The rest is text to be scored on.
IMAGE_SHARE = 0.75


@dataclass
class ImageChats:
    """For one source."""

    model: Path
    length: int
    _pack: Illustrated | None = None
    _packed: list[bytes] = field(default_factory=list)

    @cached_property
    def _processor(self) -> Processor:
        return Processor(self.model)

    def illustrate(self, row: Row, content: Content, document: Document) -> Document:
        """The document with its row's images, each as faithful as a sequence has room for."""
        found = [(turn, read_image(one, row.folder)) for turn, one in image_references(row.value)]
        if not found:
            raise Unusable("a message has a place for an image, and the row has none")
        try:
            for _, file in found:
                open_image(file)
        except Exception:  # Each of Pillow's decoders raises errors of its own.
            raise Unusable("a file is not an image that Pillow reads") from None
        messages, files = _with_images(row, content, found)
        try:
            text = self._processor.render(messages)
            for reduction in range(len(REDUCTIONS)):
                chat = Illustrated(text, files, reduction)
                if (end := self._tokens(chat)[1]) <= IMAGE_SHARE * self.length:
                    digests = (hashlib.sha256(file).digest() for file in files)
                    fingerprint = b"".join([document.fingerprint, *digests])
                    return replace(document, fingerprint=fingerprint, illustrated=chat)
        except (TemplateError, TypeError, ValueError) as error:
            raise Unusable(f"the model's processor rejects them ({str(error)[:80]})") from None
        raise Unusable(f"they need a --length of {int(end / IMAGE_SHARE) + 1}")

    def pack(self, document: Document) -> Bundle | None:
        """A sequence, once this document fills one. Only text is ever cut."""
        chat = document.illustrated
        assert chat
        if pack := self._pack:
            reduction = max(pack.reduction, chat.reduction)
            chat = Illustrated(f"{pack.text}\n{chat.text}", pack.files + chat.files, reduction)
        ids, end = self._tokens(chat)
        if pack and end >= self.length:
            # Its images would cross the end, so its text alone fills the rest.
            text = re.sub(rf"{PLACEHOLDER}\s*", "", document.text)
            chat = replace(pack, text=f"{pack.text}\n{text}")
            ids, _ = self._tokens(chat)
        self._pack, self._packed = chat, [*self._packed, document.fingerprint]
        if len(ids) < self.length:
            return None
        bundle = Bundle([ids[: self.length]], self._packed, chat)
        self._pack, self._packed = None, []
        return bundle

    def _tokens(self, chat: Illustrated) -> tuple[np.ndarray, int]:
        """Its ids, and how many of them it takes to hold every image."""
        ids = self._processor(chat)["input_ids"][0].numpy().astype(np.int32)
        return ids, int(np.flatnonzero(ids == self._processor.image_token).max()) + 1


def _with_images(
    row: Row, content: Content, found: list[tuple[int | None, bytes]]
) -> tuple[list[dict[str, Any]], tuple[bytes, ...]]:
    """Messages as processors read them, with images before a turn's text, and those in order."""
    caption: list[dict[str, Any]] = [
        {"role": "user", "content": ""},
        {"role": "assistant", "content": content},
    ]
    messages = content.messages if isinstance(content, Chat) else caption
    first = next((i for i, message in enumerate(messages) if message["role"] == "user"), 0)
    # A system prompt from another column comes before the row's own messages.
    added = len(messages) - len(list(messages_in(row.value)))
    turns = [first if turn is None or added not in (0, 1) else turn + added for turn, _ in found]
    rendered = [
        message
        | {
            "content": [
                *[{"type": "image"}] * turns.count(number),
                {"type": "text", "text": str(message["content"]).replace(PLACEHOLDER, "").strip()},
            ]
        }
        for number, message in enumerate(messages)
    ]
    return rendered, tuple(found[i][1] for i in sorted(range(len(found)), key=turns.__getitem__))
