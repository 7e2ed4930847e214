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
from quant_pipeline.data.prefixes import MIN_CHAT_PREFIX, opening_context
from quant_pipeline.data.rows import Row
from quant_pipeline.data.templates import as_template_reads, template_variables
from quant_pipeline.data.tokenizer import Tokenizer
from quant_pipeline.runtime.images import REDUCTIONS, Illustrated, Processor, open_image
from quant_pipeline.runtime.unscored import Span

# The largest share of a sequence that one chat's images may take. The rest is text to score.
IMAGE_SHARE = 0.75


@dataclass
class ImageChats:
    """Renders and packs the chats with images of one source."""

    model: Path
    length: int
    tokenizer: Tokenizer
    _pack: Illustrated | None = None
    _packed: list[bytes] = field(default_factory=list)
    _system_prompts: set[str] = field(default_factory=set)
    # The ids of each system prompt that was repeated, as it appears in the sequences.
    _repeated: set[tuple[int, ...]] = field(default_factory=set)

    @cached_property
    def _processor(self) -> Processor:
        return Processor(self.model)

    def illustrate(self, row: Row, content: Content, document: Document) -> Document:
        """Return the document with its row's images, at the highest resolution that fits."""
        images = [
            (turn, read_image(reference, row.folder))
            for turn, reference in image_references(row.value)
        ]
        if not images:
            raise Unusable("a message has a place for an image, and the row has none")
        try:
            for _, file in images:
                open_image(file)
        except Exception:  # Each of Pillow's decoders raises errors of its own.
            raise Unusable("a file is not an image that Pillow reads") from None
        try:
            messages, files = _with_images(row, self._messages(content), images)
            variables = {}
            if isinstance(content, Chat):
                variables = template_variables(str(self.tokenizer.inner.chat_template), content)
            text = self._processor.render(messages, **variables)
            for reduction in range(len(REDUCTIONS)):
                chat = Illustrated(text, files, reduction)
                if (end := self._tokens(chat)[1]) <= IMAGE_SHARE * self.length:
                    digests = (hashlib.sha256(file).digest() for file in files)
                    fingerprint = b"".join([document.fingerprint, *digests])
                    return replace(document, fingerprint=fingerprint, illustrated=chat)
        except (TemplateError, TypeError, ValueError) as error:
            raise Unusable("the model's processor rejects them", str(error)[:80]) from None
        raise Unusable(f"they need a --length of {int(end / IMAGE_SHARE) + 1}")

    def pack(self, document: Document) -> Bundle | None:
        """Add a document to the current sequence, and return that sequence once it is full.

        Only text is ever truncated, never an image.
        """
        chat = document.illustrated
        assert chat
        if pack := self._pack:
            reduction = max(pack.reduction, chat.reduction)
            chat = Illustrated(f"{pack.text}\n{chat.text}", pack.files + chat.files, reduction)
        ids, end = self._tokens(chat)
        if pack and end >= self.length:
            # The document's images would cross the end, so only its text fills the rest.
            text = re.sub(rf"{PLACEHOLDER}\s*", "", document.text)
            chat = replace(pack, text=f"{pack.text}\n{text}")
            ids, _ = self._tokens(chat)
        self._pack, self._packed = chat, [*self._packed, document.fingerprint]
        if len(ids) < self.length:
            return None
        bundle = Bundle([ids := ids[: self.length]], self._packed, chat, self._unscored(ids))
        self._pack, self._packed = None, []
        return bundle

    def _messages(self, content: Content) -> list[dict[str, Any]]:
        """Return the messages to render. A repeated system prompt is shortened and not scored."""
        if not isinstance(content, Chat):
            return [{"role": "user", "content": ""}, {"role": "assistant", "content": content}]
        first, *others = content.messages
        if first["role"] == "system" and first["content"] in self._system_prompts:
            whole = self.tokenizer.encode(first["content"], is_chat=True)
            if len(kept := opening_context(whole, self.length)) < len(whole):
                first = first | {"content": self.tokenizer.decode(kept)}
            # Drop the first and last tokens, which may merge with the template's.
            inner = self.tokenizer.encode(first["content"].strip(), is_chat=True)[1:-1]
            if len(inner) >= MIN_CHAT_PREFIX:
                self._repeated.add(tuple(inner))
        elif first["role"] == "system":
            self._system_prompts.add(first["content"])
        if not self.tokenizer.inner.chat_template:
            return [first, *others]
        return as_template_reads(self.tokenizer.inner, [first, *others], content.tools)

    def _unscored(self, ids: np.ndarray) -> dict[bytes, list[Span]]:
        """Return the spans of repeated system prompts in a sequence, keyed by its bytes."""
        row = tuple(ids.tolist())
        spans = [
            (start, min(start + len(prompt), len(row)))
            for prompt in sorted(self._repeated)
            for start in np.flatnonzero(ids[:-MIN_CHAT_PREFIX] == prompt[0]).tolist()
            if row[start : start + len(prompt)] == prompt[: len(row) - start]
        ]
        return {ids.tobytes(): spans} if spans else {}

    def _tokens(self, chat: Illustrated) -> tuple[np.ndarray, int]:
        """Return the chat's token ids, and the position just after its last image token."""
        ids = self._processor(chat)["input_ids"][0].numpy().astype(np.int32)
        return ids, int(np.flatnonzero(ids == self._processor.image_token).max()) + 1


def _with_images(
    row: Row, messages: list[dict[str, Any]], images: list[tuple[int | None, bytes]]
) -> tuple[list[dict[str, Any]], tuple[bytes, ...]]:
    """Return the messages in a processor's format, and the image files in the same order.

    A turn's images come before its text.
    """
    first = next((i for i, message in enumerate(messages) if message["role"] == "user"), 0)
    # A system prompt from another column comes before the row's own messages.
    added = len(messages) - len(list(messages_in(row.value)))
    turns = [first if turn is None or added not in (0, 1) else turn + added for turn, _ in images]
    rendered = [
        message | {"content": [*[{"type": "image"}] * turns.count(number), *_parts(message)]}
        for number, message in enumerate(messages)
    ]
    return rendered, tuple(images[i][1] for i in sorted(range(len(images)), key=turns.__getitem__))


def _parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message["content"]
    *traces, text = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return [*traces, text | {"text": text["text"].replace(PLACEHOLDER, "").strip()}]
