"""What a row holds reaches the tokens as a server would render it, or is counted and named."""

import json
import shutil

import pytest

from quant_pipeline.data.documents import Tally, read_documents
from quant_pipeline.data.rows import Row
from quant_pipeline.data.tokenizer import Tokenizer
from tests.data.helpers import stories, write_jsonl

QUESTION = {"role": "user", "content": "Why?"}
ANSWER = {"role": "assistant", "content": "Because."}
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALL = {"name": "add", "arguments": {"a": 1}}
TEXT_PART = {"type": "text", "text": "Because."}


def each_turn(body):
    return "{% for m in messages %}[{{ m.role }}]" + body + "{% endfor %}"


PLAIN = each_turn("{{ m.content }}")
WITH_TOOLS = "{{ tools | tojson }}" + each_turn(
    "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
)
READS = {
    **{
        key: each_turn(f"{{% if m.{key} %}}({{{{ m.{key} }}}}){{% endif %}}{{{{ m.content }}}}")
        for key in ("reasoning", "reasoning_content", "thinking")
    },
    "a part": each_turn(
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ '(' + p.thinking + ')' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}"
    ),
}
TRACED = {
    **{
        key: {"messages": [QUESTION, ANSWER | {key: "Hmm."}]}
        for key in ("reasoning", "reasoning_content", "thinking", "Thought")
    },
    "details": {"messages": [QUESTION, ANSWER | {"reasoning_details": [{"text": "Hmm."}]}]},
    "block": {
        "messages": [
            QUESTION,
            ANSWER | {"content": [{"type": "thinking", "thinking": "Hmm."}, TEXT_PART]},
        ]
    },
    "column": {"question": "Why?", "reasoning": "Hmm.", "answer": "Because."},
}


@pytest.fixture(scope="module")
def render(model):
    tokenizer = Tokenizer(model)

    def render(template, row):
        """The row's text, and what was left out of it."""
        tokenizer.inner.chat_template, tally = template, Tally("a")
        rows = iter([Row("a", "line 1", row)])
        (document,) = read_documents(rows, tokenizer.render, tally, set())
        return document.text, dict(tally.left_out)

    return render


@pytest.mark.parametrize("shape", TRACED)
@pytest.mark.parametrize("place", READS)
def test_a_trace_goes_where_the_template_reads_it(render, place, shape):
    assert render(READS[place], TRACED[shape]) == ("[user]Why?[assistant](Hmm.)Because.", {})


@pytest.mark.parametrize(
    "answer", [{"reasoning": "Hmm."}, {"content": "<think>\nHmm.\n</think>\n\nBecause."}]
)
def test_a_template_that_strips_every_trace_keeps_the_last(render, answer):
    template = each_turn("{{ m.content.split('</think>')[-1] | trim }}")
    text, left_out = render(template, {"messages": [QUESTION, ANSWER | answer] * 2})
    earlier = "[user]Why?[assistant]Because."
    assert text == f"{earlier}[user]Why?[assistant]<think>\nHmm.\n</think>\n\nBecause."
    assert left_out == {"reasoning traces of earlier turns": 1}


@pytest.mark.parametrize(
    "row",
    [
        {
            "tools": [TOOL],
            "messages": [
                QUESTION,
                {"role": "assistant", "function_call": CALL | {"arguments": '{"a": 1}'}},
                {"role": "function", "content": "2"},
            ],
        },
        {
            "tools": json.dumps([TOOL["function"]]),
            "conversations": [
                {"from": "human", "value": "Why?"},
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": "2"},
            ],
        },
        {
            "tools": [{"name": "add", "input_schema": {"type": "object"}}],
            "messages": [
                QUESTION,
                ANSWER | {"content": [{"type": "tool_use", "name": "add", "input": {"a": 1}}]},
                QUESTION | {"content": [{"type": "tool_result", "content": "2"}]},
            ],
        },
    ],
    ids=["openai", "sharegpt", "anthropic"],
)
def test_tools_go_through_the_template_for_tools(render, row):
    expected = f"{json.dumps([TOOL])}[user]Why?[assistant]{json.dumps(CALL)}[tool]2"
    assert render({"default": PLAIN, "tool_use": WITH_TOOLS}, row) == (expected, {})


def test_a_row_sets_variables_and_never_the_template(render):
    variables = {"enable_thinking": False, "chat_template": "Mine", "tokenize": True}
    row = {"body": {"messages": [QUESTION], "chat_template_kwargs": variables}}
    text, left_out = render("{{ enable_thinking }}" + PLAIN, row)
    assert text == "False[user]Why?"
    assert left_out == {f"template variables named `{n}`": 1 for n in ("chat_template", "tokenize")}


def test_a_developer_is_a_system_only_to_a_template_that_knows_none(render):
    row = {"messages": [QUESTION, {"role": "developer", "content": "Be brief."}]}
    assert render(PLAIN, row)[0] == "[system]Be brief.[user]Why?"
    assert render("{# 'developer' #}" + PLAIN, row)[0] == "[user]Why?[developer]Be brief."


def test_all_that_is_left_out_is_counted(render):
    messages = [
        {"role": "system", "content": "Be brief."},
        QUESTION | {"name": "Ada", "content": [TEXT_PART, {"type": "file"}]},
        ANSWER | {"thinking": "Hmm.", "tool_calls": [CALL, CALL], "weight": 1, "a secret": 1},
    ]
    row = {"id": "7", "messages": messages, "tools": [TOOL], "critique": stories(1)[0]}
    template = each_turn("{{ m.content if m.role != 'system' }}")
    assert render(template, row)[1] == {
        "system messages": 1,
        "reasoning traces": 1,
        "tool calls": 2,
        "`tools`": 1,
        "content parts of type `file`": 1,
        "message fields named `name`": 1,
        "message fields named `weight`": 1,
        "message fields named something else": 1,
        "cells of the column `critique`": 1,
    }


def test_findings_name_what_is_dropped_and_quote_nothing(build, model, tmp_path):
    strict = shutil.copytree(model, tmp_path / "strict")
    refusal = "{{ raise_exception(m.content) if m.role == 'tool' }}"
    (strict / "chat_template.jinja").write_text(each_turn(refusal + "{{ m.content }}"))
    rows = [
        {"messages": [{"role": "tool", "content": "secret"}]},
        {"messages": [QUESTION, {"content": "This secret turn has no role."}]},
        *(
            {"messages": [{"role": "user", "content": s}, ANSWER | {"thinking": s}]}
            for s in stories(8)
        ),
    ]
    (folder := tmp_path / "chats").mkdir()
    write_jsonl(folder / "secret.jsonl", rows)
    outcome, _ = build(folder, model=strict)
    rejected, unreadable, traces = outcome.findings
    assert "1 of the 10 rows" in rejected.message and "rejected by the chat" in rejected.message
    assert "line 2 of one of its files: not a chat" in unreadable.message
    assert traces.severity == "warning" and "reasoning traces (8)" in traces.message
    assert not any(word in str(outcome) for word in ("secret", "#0.", str(tmp_path)))


def test_the_processors_template_is_used(build, model, tmp_path):
    legacy = shutil.copytree(model, tmp_path / "legacy")
    template = legacy / "chat_template.jinja"
    (legacy / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    chats = write_jsonl(tmp_path / "a.jsonl", [{"prompt": s, "answer": "No."} for s in stories(8)])
    assert build(chats, model=legacy)[1] == build(chats)[1]


def test_text_that_was_rendered_already_starts_once(build, tmp_path):
    marked = write_jsonl(tmp_path / "a.jsonl", [f"<s>{text}" for text in stories(8)])
    assert build(marked)[1] == build(write_jsonl(tmp_path / "b.jsonl", stories(8)))[1]


def test_later_windows_get_the_start_token_that_only_the_template_writes(build, model, tmp_path):
    bare = shutil.copytree(model, tmp_path / "bare")
    saved = json.loads((bare / "tokenizer.json").read_text())
    (bare / "tokenizer.json").write_text(json.dumps(saved | {"post_processor": None}))
    (bare / "chat_template.jinja").write_text("{{ bos_token }}" + PLAIN)
    assert not (tokenizer := Tokenizer(bare)).start
    rows = [{"prompt": text, "answer": "No."} for text in stories(3, words=100)]
    _, parts = build(write_jsonl(tmp_path / "a.jsonl", rows), model=bare)
    assert [ids[0] for ids in parts["calibration"]] == [tokenizer.inner.bos_token_id] * 4
