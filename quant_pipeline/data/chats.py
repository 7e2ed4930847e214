"""Converts the common chat formats to the one that chat templates read."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from quant_pipeline.data.limits import is_too_deep
from quant_pipeline.data.rows import normalize_name, quoted_name

Message = dict[str, Any]

ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts")
# A parsed message holds its reasoning trace under this key, wherever the row had it.
TRACE = "reasoning_content"
# Names for a reasoning trace, as a message's key, a content part's type, or a row's column.
TRACE_KEYS = (
    *("reasoning", TRACE, "reasoning_text", "reasoning_trace", "reasoning_details"),
    *("thinking", "thinking_blocks", "think", "thought", "thoughts"),
    *("chain_of_thought", "cot", "complex_cot"),
)
# The fields of a request that a server hands to the chat template, besides `chat_template_kwargs`.
VARIABLE_KEYS = ("reasoning_effort", "documents")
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
    "tool_call": "assistant",
    "function": "tool",
    "observation": "tool",
    "function_response": "tool",
    "tool_response": "tool",
}
KNOWN_ROLES = {*ROLES, *ROLES.values(), "system", "developer"}
STRUCTURE = re.compile(r"""\s*[\[{][\s\[{]*(?P<quote>["'}\]])""")
_MEDIA = re.compile(r"(input_)?(image|video|audio)(s|_url|_path)?")
_READ_KEYS = {
    *(*ROLE_KEYS, *CONTENT_KEYS, *TRACE_KEYS),
    *("name", "tool_call_id", "tool_calls", "function_call", "refusal"),
}


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    # Further variables for the chat template, such as `enable_thinking`.
    variables: dict[str, Any] = field(default_factory=dict)
    # Counts of the fields and content parts that could not be parsed, by their description.
    unparsed: Counter[str] = field(default_factory=Counter, compare=False)

    def as_plain_text(self) -> str:
        """Join the messages as paragraphs, for a model that has no chat template."""
        paragraphs = []
        for message in self.messages:
            paragraphs += [message.get(TRACE), message["content"]]
            if "tool_calls" in message:
                paragraphs.append(json.dumps(message["tool_calls"], default=str))
        return "\n\n".join(filter(None, paragraphs))


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and _role(lower_keys(value)) in KNOWN_ROLES


def parse_chat(messages: Any, request: Mapping[str, Any]) -> Chat | None:
    """Parse a list of turns. Return None if `messages` is anything else, or has no text.

    `request` holds the fields beside the messages, such as `tools` and `system`.
    """
    if not isinstance(messages := unpack(messages), list):
        return None
    unparsed: Counter[str] = Counter()
    turns = [list(_parse_turn(unpack(turn), unparsed)) for turn in messages]
    parsed = [message for turn in turns for message in turn]
    if not all(turns) or not Chat(parsed).as_plain_text().strip():
        return None
    system = _text_of(request.get("system") or request.get("system_prompt") or "")
    if system.strip() and parsed[0]["role"] not in ("system", "developer"):
        parsed.insert(0, {"role": "system", "content": system})
    if parsed[-1]["role"] == "assistant" and (trace := _trace_in(request)):
        parsed[-1].setdefault(TRACE, trace)
    return Chat(parsed, _parse_tools(request, unparsed), _variables(request), unparsed)


def unpack(cell: Any) -> Any:
    """Parse a cell that holds a list or a dict as a string, and return any other cell as it is.

    The string may be JSON, or a Python literal as pandas writes it.
    """
    if not isinstance(cell, str) or not (start := STRUCTURE.match(cell)):
        return cell
    parse = ast.literal_eval if start["quote"] == "'" else json.loads
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if not is_too_deep(value := parse(cell.strip())):
            return value
    return cell


def lower_keys(record: Any) -> dict[str, Any]:
    """Return a record with normalized keys and without null values."""
    # Arrow gives every record every key, with null where it had none.
    cells = record.items() if isinstance(record, dict) else ()
    return {normalize_name(key): value for key, value in cells if value is not None}


def _parse_turn(turn: Any, unparsed: Counter[str]) -> Iterator[Message]:
    """Yield a turn's message, after one for each tool result in it (Anthropic's API format)."""
    if not (role := _role(fields := lower_keys(turn))):
        return
    content = next((fields[key] for key in CONTENT_KEYS if key in fields), "")
    calls = _as_list(fields.get("tool_calls") or fields.get("function_call"))
    if role in ("function_call", "tool_call") and not isinstance(unpack(content), str):
        content, calls = "", calls + _as_list(content)
    texts, thoughts, results = [], [], []
    for part in content if isinstance(content, list) else [content]:
        part_fields = lower_keys(part)
        kind = normalize_name(part_fields.get("type", ""))
        if kind in TRACE_KEYS or part_fields.get("thought") is True:
            thoughts.append(_trace_text(part))
        elif kind == "tool_use":
            calls.append(part)
        elif kind == "tool_result":
            results.append(part_fields)
        elif text := _text_of(part):
            texts.append(text)
        elif kind not in ("", "text") and not _MEDIA.fullmatch(kind):
            unparsed[f"content parts of type {quoted_name(kind)}"] += 1
    for result in results:
        call_id = {"tool_call_id": result["tool_use_id"]} if "tool_use_id" in result else {}
        yield {"role": "tool", "content": _text_of(result), **call_id}

    text = "\n".join(texts) or _text_of(fields.get("refusal", ""))
    message: Message = {"role": ROLES.get(role, role), "content": text}
    message |= {key: fields[key] for key in ("name", "tool_call_id") if key in fields}
    if trace := _trace_in(fields) or "\n".join(filter(None, thoughts)):
        message[TRACE] = trace
    if calls:
        message["tool_calls"] = [_parse_call(unpack(call)) for call in calls]
    for key in fields.keys() - _READ_KEYS:
        if fields[key] not in ("", [], {}) and not _MEDIA.fullmatch(key):
            unparsed[f"message fields named {quoted_name(key)}"] += 1
    if text or trace or calls or not results:
        yield message


def _parse_call(call: Any) -> Any:
    """Normalize a tool call. OpenAI's arguments are a JSON string, and templates expect a dict."""
    if not isinstance(call, dict):
        return call
    if not isinstance(function := unpack(call.get("function")) or call, dict):
        return call
    arguments = function.get("arguments") or function.get("input") or function.get("args") or {}
    function = {"name": function.get("name"), "arguments": unpack(arguments)}
    identifier = {"id": call["id"]} if call.get("id") is not None else {}
    return {"type": "function", "function": function} | identifier


def _parse_tools(request: Mapping[str, Any], unparsed: Counter[str]) -> list[dict[str, Any]] | None:
    """Return the tools in OpenAI's API format, which is how a server passes them to a template."""
    tools = []
    for tool in map(unpack, _as_list(request.get("tools") or request.get("functions"))):
        if not isinstance(tool := _without_nulls(tool), dict):
            unparsed["`tools` that are not JSON objects"] += 1
        elif "function" in tool or "name" not in tool:
            tools.append(tool)
        else:
            names = {key: "parameters" if key == "input_schema" else key for key in tool}
            function = {names[key]: value for key, value in tool.items() if key != "type"}
            tools.append({"type": "function", "function": function})
    return tools or None


def _without_nulls(schema: Any) -> Any:
    """Remove nulls from a tool's schema. Arrow adds them for every other tool's parameters."""
    if not isinstance(schema, dict):
        return schema
    kept = (key for key, value in schema.items() if value is not None or key == "default")
    return {key: _without_nulls(schema[key]) for key in kept}


def _variables(request: Mapping[str, Any]) -> dict[str, Any]:
    variables = {key: unpack(request[key]) for key in VARIABLE_KEYS if request.get(key)}
    for holder in (lower_keys(unpack(request.get("extra_body"))), request):
        if isinstance(given := unpack(holder.get("chat_template_kwargs")), dict):
            variables |= {str(key): value for key, value in given.items() if value is not None}
    return variables


def _trace_in(fields: Mapping[str, Any]) -> str:
    """Return the first reasoning trace in `fields`. Servers repeat it under several keys."""
    return next(filter(str.strip, (_trace_text(fields.get(key)) for key in TRACE_KEYS)), "")


def _trace_text(value: Any) -> str:
    """Return a reasoning trace's text. A setting such as `{"effort": "low"}` or `true` has none."""
    if isinstance(value, list):
        return "\n".join(filter(None, map(_trace_text, value)))
    if isinstance(value, dict):
        keys = (*TRACE_KEYS, *CONTENT_KEYS)
        return next(filter(None, (_trace_text(value.get(key)) for key in keys)), "")
    return value if isinstance(value, str) else ""


def _text_of(content: Any) -> str:
    """Return the text of a message's content parts, without any images, video or audio."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(_text_of, content)))
    if isinstance(content, dict):
        if "text" in content or "type" in content:
            keys = ("text", "content", "refusal")
            return _text_of(next(filter(None, map(content.get, keys)), ""))
        return json.dumps(content, ensure_ascii=False, default=str)
    return str(content)


def _as_list(cell: Any) -> list[Any]:
    value = unpack(cell)
    return list(value) if isinstance(value, list) else [value] if value else []


def _role(fields: dict[str, Any]) -> str:
    return next((normalize_name(fields[key]) for key in ROLE_KEYS if key in fields), "")
