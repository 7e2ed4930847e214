"""Renders a chat as a server would, and finds what the model's chat template leaves out of it."""

import inspect
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache
from typing import Any

from jinja2 import TemplateError

from quant_pipeline.data.chats import KNOWN_ROLES, TRACE, Chat, Message
from quant_pipeline.data.rows import quoted_name

# Some templates print today's date, which would change the tokens every day.
FIXED_DATE = datetime(2025, 1, 1)
PROBE = "Is this shown?"
# vLLM gives a template the trace under both of the first keys. gpt-oss reads `thinking`, and
# Mistral's templates read a content part.
AS_PART = ("content",)
TRACE_PLACES = (("reasoning", TRACE), ("thinking",), ("thought",), AS_PART)
THINK, END_THINK = "<think>", "</think>"
TRACES, TOOL_CALLS, TOOLS = "reasoning traces", "tool calls", "`tools`"
EARLIER_TRACES = "reasoning traces of earlier turns"
_RENDERING_ERRORS = (TemplateError, TypeError, ValueError, LookupError, AttributeError)
_MARK = "QuantPipelineMark{}End"


class Unrenderable(Exception):
    """The model's chat template rejects a chat, such as one whose roles don't alternate."""


@dataclass(frozen=True)
class Rendered:
    text: str
    # Counts of the messages and fields that the template dropped, by their description.
    left_out: Counter[str] = field(default_factory=Counter)


def render_chat(tokenizer: Any, chat: Chat, add_generation_prompt: bool = False) -> Rendered:
    def render(variant: Chat) -> str:
        return _render(tokenizer, variant, add_generation_prompt)

    try:
        text = render(chat)
    except _RENDERING_ERRORS as error:
        raise Unrenderable(" ".join(str(error).split())[:80]) from error
    left_out: Counter[str] = Counter()
    # A template that raises on an altered chat has read the altered field, so it isn't dropped.
    with suppress(*_RENDERING_ERRORS):
        marked, kinds = _with_marks(chat)
        shown = set(re.findall(_MARK.format(r"\d+"), render(marked)))
        left_out.update(kind for mark, kind in kinds.items() if mark not in shown)
    for kind, count, variant in _without_each_field(chat):
        with suppress(*_RENDERING_ERRORS):
            if render(variant) == text:
                left_out[kind] = count
    template = tokenizer.get_chat_template(tools=chat.tools)
    for name in chat.variables.keys() - template_variables(template, chat).keys():
        left_out[f"template variables named {quoted_name(name)}"] = 1
    return Rendered(text, left_out)


def as_template_reads(tokenizer: Any, messages: list[Message], tools: Any = None) -> list[Message]:
    """Convert the messages' roles, reasoning traces and contents to the form the template reads."""
    template = tokenizer.get_chat_template(tools=tools)
    if not re.search("""["']developer["']""", template):
        messages = _developer_as_system(messages)
    return [_message_for(template, message) for message in messages]


def template_variables(template: str, chat: Chat) -> dict[str, Any]:
    """Return the template's variables. A row can't override `apply_chat_template`'s arguments."""
    from_row = {
        name: value
        for name, value in chat.variables.items()
        if name not in _reserved_names() and re.search(rf"\b{re.escape(name)}\b", template)
    }
    return from_row | {"tools": chat.tools}


def with_fixed_date(template: str) -> str:
    """Write the date into the template, as transformers passes it only data and no functions."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: f"{found[1]}{FIXED_DATE:{found[2]}}{found[1]}", template)


def _render(tokenizer: Any, chat: Chat, add_generation_prompt: bool) -> str:
    template = tokenizer.get_chat_template(tools=chat.tools)

    def apply(messages: list[Message]) -> str:
        return str(
            tokenizer.apply_chat_template(
                as_template_reads(tokenizer, messages, chat.tools),
                chat_template=with_fixed_date(template),
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **template_variables(template, chat),
            )
        )

    text = apply(chat.messages)
    trace, answer = _trace_and_answer(last := chat.messages[-1])
    if not trace or trace in text or (THINK not in template and END_THINK not in template):
        return text
    # DeepSeek-R1's template has no place for the last turn's trace, since it only ever renders
    # prompts. The engine still runs those tokens as the model writes them, so they are put back.
    mark = _MARK.format("")
    bare = {key: value for key, value in last.items() if key != TRACE}
    text = apply([*chat.messages[:-1], bare | {"content": mark + answer}])
    empty_block = rf"({THINK}\s*)?({END_THINK}\s*)?{mark}"
    return re.sub(empty_block, lambda _: f"{THINK}\n{trace}\n{END_THINK}\n\n", text)


def _trace_and_answer(message: Message) -> tuple[str, str]:
    """Split a message into its reasoning trace and its answer. The trace may be in think tags."""
    if message["role"] != "assistant":
        return "", message["content"]
    inline, tag, answer = message["content"].rpartition(END_THINK)
    trace = message.get(TRACE) or inline.strip().removeprefix(THINK)
    return trace.strip(), answer.lstrip("\n") if tag else answer


def _message_for(template: str, message: Message) -> Message:
    adapted = {key: value for key, value in message.items() if key != TRACE}
    trace = message.get(TRACE)
    place = _trace_place(template) if trace else ()
    if place == AS_PART or not _keeps_strings(template):
        adapted["content"] = [{"type": "text", "text": message["content"]}]
    return _with_trace(adapted, place, trace)


def _with_trace(message: Message, place: tuple[str, ...], trace: Any) -> Message:
    if place == AS_PART:
        return message | {"content": [{"type": "thinking", "thinking": trace}, *message["content"]]}
    return message | dict.fromkeys(place, trace)


@cache
def _trace_place(template: str) -> tuple[str, ...]:
    """Probe the template to find the keys, or the content part, that it reads a trace from."""
    for place in TRACE_PLACES:
        as_parts = place == AS_PART or not _keeps_strings(template)
        question = "Why?" if _keeps_strings(template) else [{"type": "text", "text": "Why?"}]
        answer = [{"type": "text", "text": "Because."}] if as_parts else "Because."
        turn = _with_trace({"role": "assistant", "content": answer}, place, PROBE)
        text = _probe(template, [{"role": "user", "content": question}, turn])
        # A template that doesn't support content parts prints the list's `repr`.
        if PROBE in text and repr(PROBE) not in text:
            return place
    return TRACE_PLACES[0]


@cache
def _keeps_strings(template: str) -> bool:
    """Return whether the template renders string content. Some multimodal ones need a list."""
    plain, parts = (
        PROBE in _probe(template, [{"role": "user", "content": content}])
        for content in (PROBE, [{"type": "text", "text": PROBE}])
    )
    return plain or not parts


def _probe(template: str, messages: list[Message]) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    with suppress(*_RENDERING_ERRORS):
        tokens: dict[str, Any] = {"bos_token": "", "eos_token": ""}
        return str(render_jinja_template([messages], chat_template=template, **tokens)[0][0])
    return ""


@cache
def _reserved_names() -> set[str]:
    from transformers import PreTrainedTokenizerBase

    parameters = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
    return {*parameters, "messages", "conversations"} - {"documents"}


def _developer_as_system(messages: list[Message]) -> list[Message]:
    """Merge developer and system messages into one leading system message, as vLLM does."""
    if not any(message["role"] == "developer" for message in messages):
        return messages
    roles = ("system", "developer")
    system = "\n\n".join(turn["content"] for turn in messages if turn["role"] in roles)
    others = (message for message in messages if message["role"] not in roles)
    return [{"role": "system", "content": system}, *others]


def _with_marks(chat: Chat) -> tuple[Chat, dict[str, str]]:
    """Put a unique marker in each text, reasoning trace and tool call, to see which are rendered.

    Return the marked chat, and for each marker a description of the field that holds it.
    """
    kinds: dict[str, str] = {}

    def mark(kind: str) -> str:
        kinds[marker := _MARK.format(len(kinds))] = kind
        return marker

    questions = [number for number, turn in enumerate(chat.messages) if turn["role"] == "user"]
    messages = [dict(message) for message in chat.messages]
    for number, message in enumerate(messages):
        traces = EARLIER_TRACES if number < max(questions, default=0) else TRACES
        trace, answer = _trace_and_answer(message)
        if TRACE in message:
            message[TRACE] += mark(traces)
        elif trace:
            message["content"] = message["content"].replace(END_THINK, mark(traces) + END_THINK, 1)
        if answer.strip():
            role = message["role"] if message["role"] in KNOWN_ROLES else "other"
            message["content"] += mark(f"{role} messages")
        if "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": function | {"name": f"{function['name']}{mark(TOOL_CALLS)}"}}
                for call in message["tool_calls"]
                for function in [call["function"]]
            ]
    return replace(chat, messages=messages), kinds


def _without_each_field(chat: Chat) -> Iterator[tuple[str, int, Chat]]:
    """Yield (description, count, chat without the field) for each field that can't hold a marker.

    The template reads such a field if removing it changes the rendered text.
    """
    if chat.tools:
        yield TOOLS, len(chat.tools), replace(chat, tools=None)
    for key in ("name", "tool_call_id"):
        if count := sum(key in message for message in chat.messages):
            messages = [{k: v for k, v in turn.items() if k != key} for turn in chat.messages]
            yield f"message fields named `{key}`", count, replace(chat, messages=messages)
