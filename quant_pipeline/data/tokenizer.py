"""The model's tokenizer and chat template, as calibration needs them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property, partial
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from quant_pipeline.data.chats import Chat
from quant_pipeline.data.documents import Document, Unrenderable
from quant_pipeline.data.token_ids import TokenIds
from quant_pipeline.errors import Refusal

# Cutting text changes only the last few tokens before the cut.
UNSETTLED_TOKENS = 64
# Some templates print today's date, which would change the tokens every day.
FIXED_DATE = datetime(2025, 1, 1)
PROBE = "Is this shown?"


def as_template_reads(tokenizer: Any, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A vision-language model's template may take only lists of parts, and drop a plain string."""
    if _keeps_strings(tokenizer.get_chat_template()):
        return messages
    return [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]


@cache
def _keeps_strings(template: str) -> bool:
    from transformers.utils.chat_template_utils import render_jinja_template

    def shows(content: Any) -> bool:
        with suppress(TemplateError, TypeError, ValueError):
            chat = [{"role": "user", "content": content}]
            return PROBE in render_jinja_template([chat], chat_template=template)[0][0]
        return False

    return shows(PROBE) or not shows([{"type": "text", "text": PROBE}])


class Tokenizer:
    def __init__(self, source: Path, trust_remote_code: bool = False) -> None:
        from transformers import AutoTokenizer

        try:
            self.inner = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
            probe = self.inner("a", add_special_tokens=False).input_ids
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                cause = "The model's tokenizer needs its own code."
                raise Refusal(cause, "Read that code, then pass --trust-remote-code.") from error
            raise Refusal(
                f"The model's tokenizer can't be loaded: {' '.join(str(error).split())[:300]}",
                "Save it beside the weights.",
            ) from error
        if not probe:
            raise Refusal("The model has no tokenizer files.", "Save its tokenizer beside it.")
        marked = self.inner("a").input_ids
        # What the tokenizer puts before any text: a start token, or nothing.
        self.start: list[int] = marked[: marked.index(probe[0])]
        self.newline: list[int] = self.inner("\n", add_special_tokens=False).input_ids

    def render(self, chat: Chat, add_generation_prompt: bool = False) -> str | None:
        """None if the model has no chat template."""
        if not self.inner.chat_template:
            return None
        try:
            return str(
                self.inner.apply_chat_template(
                    as_template_reads(self.inner, chat.messages),
                    tools=[*chat.tools] if chat.tools else None,
                    tokenize=False,
                    add_generation_prompt=add_generation_prompt,
                    strftime_now=FIXED_DATE.strftime,
                )
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise Unrenderable(re.sub(r"\s+", " ", str(error))[:80]) from error

    def encode(self, text: str, is_chat: bool) -> list[int]:
        return list(self.inner(text, add_special_tokens=not is_chat, verbose=False).input_ids)

    def stream(self, document: Document, first: int) -> Iterator[int]:
        """A document's ids. Only as much is tokenized as is read, beginning with about `first`."""
        if document.tokens:
            yield from self._unpadded(self._in_vocabulary(document.tokens))
            return
        done, characters = 0, 6 * (first + UNSETTLED_TOKENS)
        while characters < len(document.text):
            settled = self.encode(document.text[:characters], document.is_chat)[:-UNSETTLED_TOKENS]
            yield from settled[done:]
            done, characters = max(done, len(settled)), characters * 2
        yield from self.encode(document.text, document.is_chat)[done:]

    def join(self, ids: list[int], following: list[int]) -> list[int]:
        """With a line end between them: the end-of-text token is often the padding token too."""
        repeats_start = following[: len(self.start)] == self.start
        return ids + self.newline + following[len(self.start) if repeats_start else 0 :]

    def decode(self, ids: list[int]) -> str:
        return str(self.inner.decode(ids))

    @cached_property
    def _last_id(self) -> int:
        return max(self.inner.get_vocab().values())

    def _in_vocabulary(self, tokens: TokenIds) -> list[int]:
        if (largest := max(tokens.ids)) > self._last_id:
            raise Refusal(
                f"{tokens.place}: the token id {largest} is not in the model's vocabulary, which "
                f"ends at {self._last_id}.",
                "Tokenize the text with this model's tokenizer, or give the text itself.",
            )
        return tokens.ids

    def _unpadded(self, ids: list[int]) -> list[int]:
        """For rows without a mask. One padding token alone may be the start or end token."""
        is_padding = partial(eq, self.inner.pad_token_id)
        left, right = (len(list(takewhile(is_padding, end))) for end in (ids, reversed(ids)))
        return ids[left if left > 1 else 0 : -right if right > 1 else None]
