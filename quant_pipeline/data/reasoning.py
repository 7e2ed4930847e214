"""Prompt a chat model, and tell the reasoning in its reply from the answer.

The markers around a reasoning trace are read off the chat template, so no model is listed here.
"""

import re
from dataclasses import dataclass
from typing import Any

from quant_pipeline.data.chats import TRACE, Chat, Message
from quant_pipeline.data.templates import (
    Unrenderable,
    as_template_reads,
    render_chat,
    template_variables,
    with_fixed_date,
)

QUESTION, THOUGHT, ANSWER = (f"QuantPipeline{part}" for part in ("Question", "Thought", "Answer"))


@dataclass(frozen=True)
class Reasoning:
    """How a model that reasons by default marks its trace."""

    # The text from the end of the user's message to the end of the prompt, and to the trace.
    generation_prompt: str
    opening: str
    # The text between the trace and the answer, such as `</think>`.
    end: str

    def can_follow(self, prompt: str) -> bool:
        """Whether the model may reason next. It doesn't if the prompt starts the answer for it."""
        return prompt.endswith(self.generation_prompt)

    def answer_in(self, reply: str) -> str | None:
        """Return the reply without its reasoning, or None if the reasoning never ended."""
        if self.end in reply:
            return reply.rpartition(self.end)[2].lstrip()
        turn = _without_spaces(self.generation_prompt + reply)
        return None if turn.startswith(_without_spaces(self.opening)) else reply


def find_reasoning(tokenizer: Any) -> Reasoning | None:
    """Return None unless the chat template has a place for a trace, and leaves it open."""
    if not tokenizer.chat_template:
        return None
    question = {"role": "user", "content": QUESTION}
    reply = {"role": "assistant", TRACE: THOUGHT, "content": ANSWER}
    try:
        prompt = render_chat(tokenizer, Chat([question]), add_generation_prompt=True).text
        turn = render_chat(tokenizer, Chat([question, reply])).text
    except Unrenderable:
        return None
    if not (parts := re.search(f"{QUESTION}(.*){THOUGHT}(.*){ANSWER}", turn, re.DOTALL)):
        return None
    generation_prompt, end = prompt.rpartition(QUESTION)[2], parts[2].strip()
    return Reasoning(generation_prompt, parts[1], end) if end not in generation_prompt else None


def render_prompt(tokenizer: Any, chat: Chat, continues: bool = False) -> str:
    """Render a prompt for the assistant's next turn, or with `continues` for its last one."""
    template = tokenizer.get_chat_template(tools=chat.tools)
    return str(
        tokenizer.apply_chat_template(
            as_template_reads(tokenizer, chat.messages, chat.tools),
            chat_template=with_fixed_date(template),
            tokenize=False,
            add_generation_prompt=not continues,
            continue_final_message=continues,
            **template_variables(template, chat),
        )
    )


def render_direct_prompt(tokenizer: Any, chat: Chat) -> str:
    """Render a prompt that the answer follows at once, with an empty trace if the model reasons."""
    reply: Message = {"role": "assistant", "content": ANSWER}
    begun = Chat([*chat.messages, reply], chat.tools, chat.variables)
    return render_prompt(tokenizer, begun, continues=True).removesuffix(ANSWER)


def without_special_tokens(tokenizer: Any, text: str) -> str:
    special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    for token in sorted((token for token in special if token in text), key=len, reverse=True):
        text = text.replace(token, "")
    return text


def _without_spaces(text: str) -> str:
    return "".join(text.split())
