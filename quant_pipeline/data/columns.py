"""Finds the text in a row: a chat, a text column, a prompt and its response, or token ids."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from quant_pipeline.data.chats import Chat, is_message, lower_keys, parse_chat, unpack
from quant_pipeline.data.rows import Row, normalize_name
from quant_pipeline.data.token_ids import ID_COLUMNS, TokenIds, is_numbers, parse_token_ids
from quant_pipeline.errors import Refusal

CHAT_COLUMNS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "chosen")
PROMPT_COLUMNS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs")
RESPONSE_COLUMNS = ("response", "output", "completion", "answer", "solution", "targets", "chosen")
# These are tried after the pairs of a prompt and a response, in this order.
OTHER_TEXT_COLUMNS = ("content", "document", "article", "body", "passage", "sentence", "code")
KNOWN_COLUMNS = frozenset(
    ("text", *CHAT_COLUMNS, *PROMPT_COLUMNS, *RESPONSE_COLUMNS, *OTHER_TEXT_COLUMNS)
)
# These columns are passed to the chat template as variables, not as messages.
REQUEST_COLUMNS = ("tools", "functions", "chat_template_kwargs", "extra_body", "documents")
PROSE_CHARACTERS = 24

Content = str | Chat


def choose_columns(rows: list[Row], column: str | None) -> tuple[str, ...]:
    """Choose the columns that hold a file's text, judging by its first rows."""
    records = [row for row in rows if isinstance(row.value, dict)]
    if not records:
        return ()
    names = list(dict.fromkeys(str(name) for row in records for name in row.value if name))
    listed = ", ".join(name[:40] for name in names[:20])
    if column:
        if has_column(rows, column):
            return (column,)
        cause = f"{records[0].place}: there is no column {column!r}."
        raise Refusal(cause, f"Give --column one of: {listed}.")

    if known := [columns for row in records if (columns := _known_columns(row))]:
        return max(known, key=known.count)
    # The first rows may be empty, or hold single words.
    familiar = [name for name in names if normalize_name(name) in KNOWN_COLUMNS]
    certain = [name for name in familiar if normalize_name(name) in ("text", *CHAT_COLUMNS)]
    prose = [name for name in names if _is_prose(row.value.get(name) for row in records)]
    if ids := next((name for name in names if normalize_name(name) in ID_COLUMNS), None):
        # Prefer text to token ids, since the ids may come from another tokenizer. In a CSV file,
        # lists of ids, masks and labels are strings too, so they are ruled out as text.
        texts = (row.value.get(name) for row in records for name in familiar + prose if name != ids)
        if not any(_content(cell) and not is_numbers(cell) for cell in texts):
            return (ids,)
        prose = [name for name in prose if not is_numbers(records[0].value.get(name))]
    if len(likeliest := certain or prose or familiar) == 1:
        return (likeliest[0],)
    cause = (
        f"{' and '.join(prose)} could each be the text" if prose else "no column looks like text"
    )
    raise Refusal(f"{records[0].place}: {cause}.", f"Give --column one of: {listed}.")


def has_column(rows: list[Row], column: str) -> bool:
    records = (row.value for row in rows if isinstance(row.value, dict))
    return any(
        normalize_name(name) == normalize_name(column) for record in records for name in record
    )


def extract(row: Row, columns: tuple[str, ...], guessed: bool) -> Content | TokenIds | None:
    """Return a row's text, chat or token ids, or None if it has none.

    `guessed` says that `columns` came from `choose_columns` and not from --column.
    """
    if not isinstance(row.value, dict):
        return _content(row.value)
    if guessed and (not columns or _cell(row, columns[0]) is None):
        # A concatenation of several files may have rows with different columns.
        columns = _known_columns(row, alone=False)
    if not columns:
        return None
    cells = [_cell(row, name) for name in columns]
    if len(cells) == 1 and _holds_ids(columns[0], cells[0], guessed):
        return parse_token_ids(cells[0], _cell(row, "attention_mask"), row.place)
    request = lower_keys(row.value)
    if len(cells) == 1:
        content = _content(cells[0], request)
        return _with_logged_reply(content, row) if guessed else content
    prompt, response = cells
    extras = [_cell(row, name) for name in ("input", "context") if name != columns[0]]
    if isinstance(prompt, str):
        prompt = "\n\n".join(text for text in (prompt, *extras) if _has_text(text))
    return parse_chat(_turns(prompt, "user") + _turns(response, "assistant"), request)


def _with_logged_reply(content: Content | None, row: Row) -> Content | None:
    """Append the reply to a chat that ends without one, if the row logs it in another column."""
    if not isinstance(content, Chat) or content.messages[-1]["role"] == "assistant":
        return content
    reply = next(filter(None, (unpack(_cell(row, name)) for name in RESPONSE_COLUMNS)), None)
    # A chat API's response wraps the message, and a batch file wraps the response.
    for wrapper in ("body", "choices", 0, "message"):
        if isinstance(reply, dict):
            reply = reply.get(wrapper, reply)
        elif isinstance(reply, list) and wrapper == 0 and len(reply) > 0:
            reply = reply[0]
    turn = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
    parsed = parse_chat([turn], lower_keys(row.value)) if is_message(turn) else None
    if not parsed or parsed.messages[-1]["role"] != "assistant":
        return content
    return replace(content, messages=[*content.messages, parsed.messages[-1]])


def unread_columns(row: Row, content: Content) -> Iterator[str]:
    """Yield the columns with prose that is not in `content`. Labels and identifiers don't count."""
    text = content.as_plain_text() if isinstance(content, Chat) else content
    for name, cell in row.value.items() if isinstance(row.value, dict) else ():
        if normalize_name(name) in REQUEST_COLUMNS and isinstance(content, Chat):
            continue
        prose = next(_prose_in(unpack(cell)), "")
        # Don't report a cell that is the content itself, as text that looks like JSON is, or the
        # chat that was parsed, since the parser counts what it skips.
        if prose not in text and cell is not content and not _is_read_as(cell, content):
            yield name


def holds_prose(row: Row) -> bool:
    return any(_prose_in(row.value))


def _is_read_as(cell: Any, content: Content) -> bool:
    """Return whether `cell` holds the chat `content`, judging by the last message."""
    parsed = _content(cell)
    return (
        isinstance(parsed, Chat)
        and isinstance(content, Chat)
        and (parsed.messages[-1]["content"] == content.messages[-1]["content"])
    )


def _prose_in(cell: Any) -> Iterator[str]:
    if isinstance(cell, list | dict):
        for inner in cell.values() if isinstance(cell, dict) else cell:
            yield from _prose_in(inner)
    elif _is_long_text(cell) and not is_numbers(cell):
        yield cell.strip()


def _is_long_text(cell: Any) -> bool:
    return isinstance(cell, str) and len(cell) >= PROSE_CHARACTERS and not _is_one_word(cell)


def _known_columns(row: Row, alone: bool = True) -> tuple[str, ...]:
    """Return the columns with well-known names that hold this row's text.

    With `alone`, a prompt without a response, or a column such as `body`, may be the text too.
    """
    cells = {normalize_name(name): cell for name, cell in row.value.items()}

    def first_filled(names: Iterable[str]) -> str | None:
        return next((name for name in names if _content(cells.get(name))), None)

    chat = next((name for name in CHAT_COLUMNS if _is_whole_chat(cells.get(name))), None)
    if name := chat or first_filled(["text"]):
        return (name,)
    if (prompt := first_filled(PROMPT_COLUMNS)) and (response := first_filled(RESPONSE_COLUMNS)):
        return (prompt, response)
    if "text" in cells:
        return ()
    others = (*OTHER_TEXT_COLUMNS, *CHAT_COLUMNS, *PROMPT_COLUMNS) if alone else ("content",)
    # A column such as `code` or `document` that holds a single word is probably an identifier.
    worded = [name for name in others if not _is_one_word(cells.get(name))]
    return (name,) if (name := first_filled(worded)) else ()


def _holds_ids(column: str, cell: Any, guessed: bool) -> bool:
    """Return whether a cell holds token ids. With --column, their column may have any name."""
    return normalize_name(column) in ID_COLUMNS or (
        not guessed and isinstance(cell, list) and is_numbers(cell)
    )


def _cell(row: Row, column: str) -> Any:
    if column in row.value:
        return row.value[column]
    names = [name for name in row.value if normalize_name(name) == normalize_name(column)]
    if len(names) > 1:
        cause = f"{row.place}: the columns {names[0]!r} and {names[1]!r} have the same name."
        raise Refusal(cause, "Give --column the exact spelling of one.")
    return row.value[names[0]] if names else None


def _content(cell: Any, request: Mapping[str, Any] = {}) -> Content | None:
    value = unpack(cell)
    if isinstance(value, dict) and "messages" in value:
        # The cell is a whole chat API request, as batch files and logs hold them.
        return _content(value["messages"], {**request, **lower_keys(value)})
    if isinstance(value, list) and any(is_message(unpack(turn)) for turn in value[:2]):
        return parse_chat(value, request)
    if isinstance(cell, list):
        # Paragraphs, or the turns of a dialogue that names no roles.
        cell = "\n".join(filter(_has_text, cell))
    return cell if _has_text(cell) else None


def _turns(cell: Any, role: str) -> list[Any]:
    content = _content(cell)
    if isinstance(content, Chat):
        return turns if isinstance(turns := unpack(cell), list) else content.messages
    return [{"role": role, "content": content}] if content else []


def _is_whole_chat(cell: Any) -> bool:
    # A preference set's `chosen` may hold only the reply, with the rest under `prompt`.
    content = _content(cell)
    return isinstance(content, Chat) and any(m["role"] != "assistant" for m in content.messages)


def _has_text(cell: Any) -> bool:
    return isinstance(cell, str) and bool(cell.strip())


def _is_one_word(cell: Any) -> bool:
    return isinstance(cell, str) and cell.isascii() and len(cell.split(maxsplit=1)) < 2


def _is_prose(cells: Iterable[Any]) -> bool:
    return any(
        isinstance(content := _content(cell), Chat) or _is_long_text(content) for cell in cells
    )
