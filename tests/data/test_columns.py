"""The text is found without being named, and chats reach the template in one shape."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from quant_pipeline.data.chats import Chat
from quant_pipeline.errors import Refusal
from tests.data.helpers import read, write_jsonl

TURNS = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
PROSE = "A sentence that is long enough to be prose."
SAME_CHAT = {
    "messages": {"id": 1, "messages": TURNS, "prompt": "Why?"},
    "bare list": TURNS,
    "sharegpt": {
        "Conversations": [{"from": "human", "value": "Why?"}, {"from": "GPT:", "value": "Because."}]
    },
    "content parts": {
        "messages": [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Why?"}]},
            TURNS[1],
        ]
    },
    "pair": {"prompt": "Why?", "response": "Because."},
    "alpaca": {"instruction": "Why?", "input": "", "output": "Because."},
    "question": {"Question": "Why?", "Answer": "Because."},
    "preference": {"prompt": TURNS[:1], "chosen": TURNS[1:], "rejected": []},
    "whole preference": {"prompt": "Why?", "chosen": TURNS},
    "turns as json": {"messages": [json.dumps(turn) for turn in TURNS]},
    "logged reply": {"messages": TURNS[:1], "response": TURNS[1]},
    "logged text": {"messages": TURNS[:1], "completion": "Because."},
    "logged call": {
        "request": {"messages": TURNS[:1]},
        "response": {"body": {"choices": [{"message": TURNS[1]}]}},
    },
    "unknown name": {"id": "a1", "exchange": TURNS},
}


def chats(path, column=None):
    found = []
    read(path, column, found.append)
    return found


@pytest.mark.parametrize("shape", SAME_CHAT)
def test_each_shape_gives_the_same_chat(tmp_path, shape):
    assert chats(write_jsonl(tmp_path / "a.jsonl", [SAME_CHAT[shape]])) == [Chat(TURNS)]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_chat_in_a_table_cell(tmp_path, spell):
    with (path := tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "messages"], [1, spell(TURNS)]])
    assert chats(path) == [Chat(TURNS)]


def test_a_cell_that_only_starts_like_a_chat_is_text(tmp_path):
    texts = [
        '["Quoted"] words',
        "[1] A footnote",
        '[{"role": "user", "content": ' + "[" * 500 + "]" * 500 + "}]",
    ]
    assert read(write_jsonl(tmp_path / "a.jsonl", texts))[0] == texts


def test_tool_calls_are_the_same_from_json_and_parquet(tmp_path):
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    tools = [{"type": "function", "function": {"name": "weather"}}]
    messages = [
        TURNS[0],
        {"role": "assistant", "content": None, "tool_calls": [{"id": "7", "function": function}]},
        {"role": "tool", "tool_call_id": "7", "content": "Rain"},
    ]
    row = {"messages": messages, "tools": tools}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    call = {"id": "7", "type": "function", "function": function | {"arguments": {"city": "Oslo"}}}
    expected = [TURNS[0], {"role": "assistant", "content": "", "tool_calls": [call]}, messages[2]]
    assert chats(tmp_path / "a.parquet") == [Chat(expected, tools)]
    assert chats(write_jsonl(tmp_path / "a.jsonl", [row])) == [Chat(expected, tools)]


def test_a_pair_keeps_its_system_prompt_and_input(tmp_path):
    row = {"system": "Be brief.", "instruction": "Add.", "input": "1, 2", "output": "3"}
    assert read(write_jsonl(tmp_path / "a.jsonl", [row]))[0] == ["Be brief.\n\nAdd.\n\n1, 2\n\n3"]


def test_rows_of_several_shapes_share_a_file(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["Plain", {"messages": TURNS}, "More"])
    assert read(path)[0] == ["Plain", "Why?\n\nBecause.", "More"]


def test_a_list_of_strings_is_one_text(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"dialog": ["Why?", "Because."], "tags": ["a"]}])
    assert read(path)[0] == ["Why?\nBecause."]


def test_a_known_name_that_holds_ids_loses_to_prose(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"document": "A-17", "review": PROSE}])
    assert read(path)[0] == [PROSE]


def test_column_overrides_the_guess(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "Guessed", "Summary": "Chosen"}, "Other"])
    assert read(path, "summary")[0] == ["Chosen"]
    with pytest.raises(Refusal, match=r"no column 'sumary'.*one of: text, Summary"):
        read(path, "sumary")


def test_two_columns_of_prose_are_not_guessed_between(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"english": PROSE, "french": PROSE}])
    with pytest.raises(Refusal, match=r"line 1: english and french could each.*--column"):
        read(path)


def test_a_lone_chat_and_a_batch_request_give_the_same_text(tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]}
    (tmp_path / "chat.json").write_text(json.dumps(chat))
    batch = write_jsonl(tmp_path / "batch.jsonl", [{"custom_id": "1", "body": chat}])
    (text,) = read(batch)[0]
    assert "Hi" in text and "Ho" in text and read(tmp_path / "chat.json")[0] == [text]
