"""The model's tokenizer and chat template, as calibration needs them."""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

from quant_pipeline.checkpoint.files import read_object
from quant_pipeline.data.chats import Chat
from quant_pipeline.data.documents import Document
from quant_pipeline.data.mistral import complete_tekken
from quant_pipeline.data.templates import Rendered, render_chat
from quant_pipeline.data.token_ids import TokenIds
from quant_pipeline.errors import Refusal

# Truncating a text changes only the last few tokens before the cut, so this many are discarded.
UNSETTLED_TOKENS = 64
# Where a processor keeps a chat template that the tokenizer doesn't load.
PROCESSOR_TEMPLATES = ("chat_template.json", "processor_config.json")


def _use_processor_template(tokenizer: Any, source: Path) -> None:
    """Use the processor's chat template, as vLLM does, except for chats with tools."""
    files = (source / name for name in PROCESSOR_TEMPLATES if (source / name).is_file())
    template = next(filter(None, (read_object(file).get("chat_template") for file in files)), None)
    if isinstance(template, str) and not (source / "chat_template.jinja").is_file():
        existing = tokenizer.chat_template or template
        named = existing if isinstance(existing, dict) else {"default": existing}
        for_tools = named.get("tool_use") or named.get("default", template)
        tokenizer.chat_template = {"default": template, "tool_use": for_tools}


class Tokenizer:
    def __init__(self, source: Path, trust_remote_code: bool = False) -> None:
        from transformers import AutoTokenizer

        try:
            # Without `mistral_format`, the class would depend on whether mistral-common is
            # installed.
            self.inner = AutoTokenizer.from_pretrained(
                source, trust_remote_code=trust_remote_code, mistral_format=False
            )
            probe = self.inner("a", add_special_tokens=False).input_ids
        except (OSError, ValueError, ImportError) as error:
            if "trust_remote_code" in str(error):
                cause = "The model's tokenizer needs its own code."
                raise Refusal(cause, "Read that code, then pass --trust-remote-code.") from error
            raise Refusal(
                f"The model's tokenizer can't be loaded: {' '.join(str(error).split())[:300]}",
                "Save it beside the weights.",
            ) from error
        if not probe:
            raise Refusal("The model has no tokenizer files.", "Save its tokenizer beside it.")
        _use_processor_template(self.inner, source)
        complete_tekken(self.inner, source)
        marked = self.inner("a").input_ids
        # What the tokenizer puts before any text: a start token, or nothing.
        self.start: list[int] = marked[: marked.index(probe[0])]
        self.newline: list[int] = self.inner("\n", add_special_tokens=False).input_ids

    def render(self, chat: Chat, add_generation_prompt: bool = False) -> Rendered | None:
        """Render a chat with the model's chat template, or return None if it has none."""
        if not self.inner.chat_template:
            return None
        return render_chat(self.inner, chat, add_generation_prompt)

    def encode(self, text: str, is_chat: bool) -> list[int]:
        """Tokenize a text. As in vLLM, a chat gets only the special tokens from its template."""
        ids = list(self.inner(text, add_special_tokens=not is_chat, verbose=False).input_ids)
        # A text column may hold chats that were rendered already, start token and all.
        doubled = not is_chat and ids[: 2 * len(self.start)] == 2 * self.start
        return ids[len(self.start) :] if doubled else ids

    def window_start(self, document: Document, opening: list[int]) -> list[int]:
        """Return the tokens that begin a document's later windows. BOS may come from a template."""
        written = document.is_chat and "bos_token" in str(self.inner.chat_template)
        return opening[:1] if written and opening[0] == self.inner.bos_token_id else self.start

    def stream(self, document: Document, first: int) -> Iterator[int]:
        """Yield a document's token ids lazily, tokenizing about `first` of them to begin with."""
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
        """Join two token lists with a newline. EOS is avoided, as it is often the padding token."""
        repeats_start = following[: len(self.start)] == self.start
        return ids + self.newline + following[len(self.start) if repeats_start else 0 :]

    def decode(self, ids: list[int]) -> str:
        return str(self.inner.decode(ids))

    @cached_property
    def special(self) -> frozenset[int]:
        return frozenset(self.inner.added_tokens_decoder)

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
        """Strip padding from both ends. A single padding token stays, as it may be BOS or EOS."""
        is_padding = partial(eq, self.inner.pad_token_id)
        left, right = (len(list(takewhile(is_padding, end))) for end in (ids, reversed(ids)))
        return ids[left if left > 1 else 0 : -right if right > 1 else None]
