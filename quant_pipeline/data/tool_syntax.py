"""Parse a model's tool calls, in the syntax that its own chat template writes them in."""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import takewhile
from operator import eq
from typing import Any

from quant_pipeline.data.chats import Chat
from quant_pipeline.data.reasoning import QUESTION
from quant_pipeline.data.templates import Unrenderable, render_chat

# A function that returns the name that a reply calls, or None if it has no well-formed call.
CallParser = Callable[[str], str | None]

NAME, KEY, VALUE = "QuantPipelineName", "QuantPipelineKey", "QuantPipelineValue"
# Mistral's templates accept only nine letters or digits.
CALL_ID = "QuantPiId"
JSON_STRING = r'(?:[^"\\\n]|\\.)*'


def tool(name: str, description: str, parameter: str, meaning: str) -> dict[str, Any]:
    """Describe a function that takes one string."""
    properties = {parameter: {"type": "string", "description": meaning}}
    parameters = {"type": "object", "properties": properties, "required": [parameter]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def find_call_parser(tokenizer: Any, stop_tokens: Collection[int] = ()) -> CallParser | None:
    """Return a parser for calls with one string argument, or None if the template has no tools.

    A turn with a call may end in one of `stop_tokens`, which an engine doesn't return.
    """
    if not tokenizer.chat_template:
        return None
    question = {"role": "user", "content": QUESTION}
    call = {
        "id": CALL_ID,
        "type": "function",
        "function": {"name": NAME, "arguments": {KEY: VALUE}},
    }

    def render(**reply: Any) -> str:
        messages = [question, {"role": "assistant", "content": ""} | reply]
        return render_chat(tokenizer, Chat(messages, [tool(NAME, "Acts.", KEY, "On what.")])).text

    answering = calling = ""
    with suppress(Unrenderable):
        answering = render(content=QUESTION[::-1])
        calling = render(tool_calls=[call])
    if NAME not in answering:
        return None
    # The call is what the turn has in place of an answer, in whole tokens.
    written = _differing_part(tokenizer, calling, answering, stop_tokens)
    if VALUE not in written or not (NAME in written or CALL_ID in written):
        return _name_in_json
    return partial(_name_by_pattern, _pattern(written))


def _differing_part(tokenizer: Any, text: str, other: str, stop_tokens: Collection[int]) -> str:
    ids, others = (tokenizer.encode(one, add_special_tokens=False) for one in (text, other))
    own = ids[sum(takewhile(bool, map(eq, ids, others))) :]
    ending = sum(takewhile(bool, map(eq, reversed(own), reversed(others))))
    kept = takewhile(lambda token: token not in stop_tokens, own[: len(own) - ending])
    return str(tokenizer.decode([*kept]))


def _pattern(written: str) -> re.Pattern[str]:
    """Turn one rendered call into a pattern for any, in which white space is free."""
    # Kimi's template writes only the id, which has the form `functions.NAME:0`.
    named = NAME if NAME in written else CALL_ID
    holes = {NAME: r"[\w.:-]+", CALL_ID: r"[\w.:-]+", KEY: r"\w+"}
    holes[VALUE] = JSON_STRING if f'"{VALUE}"' in written else ".*?"
    pieces = re.findall(rf"{'|'.join(holes)}|\S", written)
    pattern = [holes.get(piece) or re.escape(piece) for piece in pieces]
    pattern[pieces.index(named)] = r"(?:functions\.)?(?P<name>[\w-]+)(?::\d+)?"
    return re.compile(r"\s*".join(pattern), re.DOTALL)


def _name_by_pattern(pattern: re.Pattern[str], reply: str) -> str | None:
    return found["name"] if (found := pattern.search(reply)) else None


def _name_in_json(reply: str) -> str | None:
    """Find a call in plain JSON, which templates that show tools but render no calls ask for."""
    for start in re.finditer("{", reply):
        with suppress(ValueError):
            call, _ = json.JSONDecoder().raw_decode(reply, start.start())
            arguments = call.get("arguments", call.get("parameters"))
            if isinstance(call.get("name"), str) and isinstance(arguments, dict):
                return str(call["name"])
    return None
