"""A tiny model that gives one fixed reply to every chat, on any engine."""

import json
from itertools import pairwise

import torch
from safetensors.torch import load_file, save_file

from tests.chat_templates import HERMES_CALL, template, tokenizer_with
from tests.tiny_models import build_tiny_model

# The reply's tokens follow those of the tiny models' tokenizer, so no held-out data has them.
FIRST_ID, VOCABULARY = 320, 384
START, STOP = "<|go|>", "<|stop|>"
CALL = ["<tool_call>", '{"name": "find_book", "arguments": {"subject": "tea"}}', "</tool_call>"]


def build_scripted_model(folder, chat_template, reply):
    """The template's prompt must end in START. The parts of `reply` in <> are special tokens."""
    build_tiny_model("llama", folder, vocab_size=VOCABULARY, max_position_embeddings=512)
    tokenizer, chain = tokenizer_with(chat_template, ()), [START, *reply, STOP]
    for token in chain:
        tokenizer.add_tokens([token], special_tokens=token.startswith("<"))
    tokenizer.save_pretrained(folder)
    ids = tokenizer.convert_tokens_to_ids(chain)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids[-1]}))
    weights = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    directions = torch.randn(len(ids) - 1, 128, generator=torch.Generator().manual_seed(0))
    # Each of these tokens has so large an embedding that it alone decides the next.
    for direction, (token, following) in zip(directions, pairwise(ids), strict=True):
        weights["model.embed_tokens.weight"][token] = 1000 * direction
        weights["lm_head.weight"][following] = 0.2 * direction / weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def build_calling_model(folder):
    return build_scripted_model(folder, template(call=HERMES_CALL, prompt=START), CALL)


def break_calls(tensors):
    """Lose the embedding of the call's arguments, after which its closing tag doesn't come."""
    tensors["model.embed_tokens.weight"][FIRST_ID + 2] = tensors["model.embed_tokens.weight"][5]


def build_reasoning_model(folder):
    """It answers 4, after a trace that holds a wrong answer and the usual stop string."""
    trace = START + "<think>{{ m.reasoning_content }}</think>"
    reply = ["<think>", "5?\nQuestion: is it 5?", "</think>", "\n4\nQuestion: and 6?"]
    return build_scripted_model(folder, template(trace, None, START), reply)
