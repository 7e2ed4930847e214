"""A model with only `tekken.json`. The expected texts are what mistral-common 1.13.1 encodes."""

import base64
import json

import pytest
from transformers import MistralConfig

from quant_pipeline.data.chats import parse_chat
from quant_pipeline.data.tokenizer import Tokenizer
from tests.data.helpers import stories, write_jsonl

CONTROL = """<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS]
[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX]
[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT] [ARGS] [CALL_ID]"""
TOOLS = [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": {}}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
MESSAGES = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "A"},
    {"role": "assistant", "content": "B"},
    {"role": "user", "content": "C"},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "D"},
]
LISTED = f"[AVAILABLE_TOOLS]{json.dumps(TOOLS)}[/AVAILABLE_TOOLS]"
SYSTEM, FIRST = "[SYSTEM_PROMPT]S[/SYSTEM_PROMPT]", "[INST]A[/INST]B</s>"
AS_JSON = '[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}]</s>'
RESULT = "[TOOL_RESULTS]abcdefghi[TOOL_CONTENT]D[/TOOL_RESULTS]"
EXPECTED = {
    3: f"<s>{FIRST}{LISTED}[INST]S\n\nC[/INST]{AS_JSON}"
    '[TOOL_RESULTS]{"content": "D", "call_id": "abcdefghi"}[/TOOL_RESULTS]',
    7: f"<s>{SYSTEM}{FIRST}{LISTED}[INST]C[/INST]{AS_JSON}{RESULT}",
    11: f"<s>{SYSTEM}{FIRST}{LISTED}[INST]C[/INST]"
    f'[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{{"a": 1}}</s>{RESULT}',
    13: f"<s>{SYSTEM}{LISTED}{FIRST}[INST]C[/INST]"
    '[TOOL_CALLS]f[ARGS]{"a": 1}</s>[TOOL_RESULTS]D[/TOOL_RESULTS]',
}


def save_tekken(folder, version):
    MistralConfig(vocab_size=296).save_pretrained(folder)
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 296, "default_num_special_tokens": 40}
    tekken = {
        "config": {"pattern": r"\S+|\s+", "version": f"v{version}", **sizes},
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None}
            for n in range(256)
        ],
        "special_tokens": [
            {"rank": n, "token_str": token, "is_control": True}
            for n, token in enumerate(CONTROL.split())
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return folder


@pytest.mark.parametrize("version", EXPECTED)
def test_a_chat_has_the_format_of_the_tokenizers_version(tmp_path, version):
    tokenizer = Tokenizer(save_tekken(tmp_path, version))
    rendered = tokenizer.render(parse_chat(MESSAGES, {"tools": TOOLS}))
    assert rendered.text == EXPECTED[version]


@pytest.mark.parametrize("row", [lambda s: s, lambda s: {"prompt": s, "answer": "No."}])
def test_every_sequence_has_one_start_token(build, tmp_path, row):
    text = write_jsonl(tmp_path / "a.jsonl", map(row, stories(8)))
    _, parts = build(text, model=save_tekken(tmp_path / "model", 7))
    assert [(ids[0], ids.count(1)) for part in parts.values() for ids in part] == [(1, 1)] * 8
