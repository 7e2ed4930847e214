"""Brings the common spellings of a chat to the one that chat templates read."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from quant_pipeline.data.limits import is_too_deep
from quant_pipeline.data.rows import fold

ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text")
ROLES = {
    "human": "user",
    "prompter": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "developer": "system",
    "function": "tool",
    "observation": "tool",
}
KNOWN_ROLES = {*ROLES, *ROLES.values()}
STRUCTURE = re.compile(r"""\s*[\[{][\s\[{]*(?P<quote>["'}\]])""")


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None

    def as_plain_text(self) -> str:
        """For a model that has no chat template."""
        turns = [
            message["content"] or json.dumps(message.get("tool_calls", ""), default=str)
            for message in self.messages
            if message["content"] or "tool_calls" in message
        ]
        return "\n\n".join(turns)


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and _role(_lower_keys(value)) in KNOWN_ROLES


def parse_chat(messages: Any, tools: Any = None, system: Any = None) -> Chat | None:
    """None if `messages` isn't a list of turns with something in it."""
    messages, tools = unpack(messages), unpack(tools)
    if not isinstance(messages, list):
        return None
    turns = [_parse_turn(unpack(turn)) for turn in messages]
    parsed = [turn for turn in turns if turn]
    if len(parsed) < len(turns) or not Chat(parsed).as_plain_text().strip():
        return None
    if isinstance(system, str) and system.strip() and parsed[0]["role"] != "system":
        parsed.insert(0, {"role": "system", "content": system})
    return Chat(parsed, [unpack(tool) for tool in tools] if isinstance(tools, list) else None)


def unpack(cell: Any) -> Any:
    """A table holds a list or a record as JSON, or as Python prints it when pandas wrote it."""
    if not isinstance(cell, str) or not (start := STRUCTURE.match(cell)):
        return cell
    parse = ast.literal_eval if start["quote"] == "'" else json.loads
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if not is_too_deep(value := parse(cell.strip())):
            return value
    return cell


def _parse_turn(turn: Any) -> dict[str, Any] | None:
    if not isinstance(turn, dict) or not (role := _role(fields := _lower_keys(turn))):
        return None
    content = next((fields[key] for key in CONTENT_KEYS if key in fields), "")
    message: dict[str, Any] = {"role": ROLES.get(role, role), "content": _text_of(content)}
    for key in ("name", "tool_call_id", "reasoning_content"):
        if key in fields:
            message[key] = fields[key]
    calls = unpack(fields.get("tool_calls"))
    if not calls and "function_call" in fields:
        calls = [fields["function_call"]]
    if isinstance(calls, list) and calls:
        message["tool_calls"] = [_parse_call(unpack(call)) for call in calls]
    return message


def _parse_call(call: Any) -> Any:
    """OpenAI's files hold arguments as a string of JSON, and templates expect a mapping."""
    if not isinstance(call, dict) or not isinstance(function := call.get("function") or call, dict):
        return call
    function = {"name": function.get("name"), "arguments": unpack(function.get("arguments") or {})}
    return {"type": "function", "function": function} | ({"id": call["id"]} if "id" in call else {})


def _text_of(content: Any) -> str:
    """The text among a message's parts. Images and audio don't reach the decoder's calibration."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(_text_of, content)))
    if isinstance(content, dict):
        if "text" in content or "type" in content:
            return _text_of(content.get("text") or content.get("content") or "")
        return json.dumps(content, ensure_ascii=False, default=str)
    return str(content)


def _lower_keys(turn: dict[Any, Any]) -> dict[str, Any]:
    # Arrow gives every message every key, with null where it had none.
    return {fold(key): value for key, value in turn.items() if value is not None}


def _role(fields: dict[str, Any]) -> str:
    return next((fold(fields[key]) for key in ROLE_KEYS if key in fields), "")
