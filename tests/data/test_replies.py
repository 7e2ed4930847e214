"""A reply's reasoning and tool calls are found by the markers in the model's own template."""

import pytest

from quant_pipeline.data.chats import Chat
from quant_pipeline.data.reasoning import find_reasoning, render_direct_prompt, render_prompt
from quant_pipeline.data.templates import render_chat
from quant_pipeline.data.tool_syntax import find_call_parser
from tests import chat_templates as styles
from tests.chat_templates import template, tokenizer_with

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("style", "opening", "end", "direct"),
    [
        (styles.OPENS_TRACE, "<think>", "</think>\n\n", "<think>\n\n</think>\n\n"),
        (styles.PROMPT_OPENS_TRACE, "", "</think>", ""),
        (styles.CHANNELS, ANALYSIS, f"<|end|>{FINAL}", FINAL),
    ],
)
def test_the_answer_is_what_follows_the_reasoning(style, opening, end, direct):
    tokenizer = tokenizer_with(style)
    reasoning = find_reasoning(tokenizer)
    assert reasoning.answer_in(f"{opening}Is it 5? No.{end}It is 4.") == "It is 4."
    assert reasoning.answer_in(f"{opening}Is it 5? Or") is None
    assert reasoning.answer_in("It is 4.") == ("It is 4." if opening else None)
    prompt = render_direct_prompt(tokenizer, Chat([{"role": "user", "content": "2 + 2?"}]))
    assert prompt == f"<s>user:2 + 2?</s>assistant:{direct}"


@pytest.mark.parametrize("style", [template(), template(styles.THINK, "", "<think></think>"), None])
def test_a_model_that_answers_at_once_has_no_reasoning(style):
    assert find_reasoning(tokenizer_with(style)) is None


def test_a_template_that_prints_the_date_gets_a_fixed_one():
    dated = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}"
    tokenizer, chat = tokenizer_with(dated + template()), Chat([{"role": "user", "content": "Hi"}])
    prompt = render_prompt(tokenizer, chat)
    assert prompt == render_chat(tokenizer, chat, True).text and prompt.startswith("01 Jan 2025<s>")


XML_CALL = (
    "<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>{% endfor %}\n</function>"
)


@pytest.mark.parametrize(
    ("call", "reply", "breaks"),
    [
        (
            styles.HERMES_CALL,
            'Sure. <tool_call>{"name":"go", "arguments":{"to": "the \\"top\\""}}</tool_call>',
            ["<tool_call>", "</tool_call>", "}", "\\"],
        ),
        (XML_CALL, "<function=go><parameter=to>a\nb</parameter></function>", ["</parameter>"]),
        (
            "[CALL]{{ c.id }}[ARGS]{{ f.arguments | tojson }}",
            '[CALL]functions.go:0[ARGS]{"to": "x"}',
            ["[ARGS]"],
        ),
        ("", 'A {set}. [{"arguments": {"to": 1}, "name": "go"}]', ['"name"', ","]),
    ],
)
def test_a_call_parses_only_in_the_templates_own_syntax(call, reply, breaks):
    tokenizer = tokenizer_with(template(call=call, end_of_call="<|call|>"))
    parse = find_call_parser(tokenizer, tokenizer.encode("<|call|>"))
    assert parse(reply) == "go"
    assert [parse(reply.replace(part, "", 1)) for part in breaks] == [None] * len(breaks)


def test_a_template_without_tools_has_no_parser():
    assert find_call_parser(tokenizer_with(template(call=None))) is None
