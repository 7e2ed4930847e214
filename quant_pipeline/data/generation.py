"""Calibration data that the model generates itself (`self`), so that a run needs no data set."""

import random
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from rich.filesize import decimal
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from quant_pipeline.data.chats import TRACE, Chat
from quant_pipeline.data.limits import too_large_to_generate
from quant_pipeline.data.prompts import PROMPTS, REQUESTS, write_prompt, write_tool_chat
from quant_pipeline.data.templates import TOOLS, Rendered, Unrenderable
from quant_pipeline.data.tokenizer import Tokenizer
from quant_pipeline.devices.attempts import batch_size
from quant_pipeline.devices.gpus import device_kind
from quant_pipeline.devices.memory import device_memory
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.models.skeleton import build_skeleton
from quant_pipeline.models.source import load_whole
from quant_pipeline.process.progress import track
from quant_pipeline.runtime.arithmetic import call_natively, is_emulated, linear
from quant_pipeline.runtime.finite import refuse_unusable_weights

SEED = 0
TOP_K = 50
# The variables by which chat templates turn reasoning on.
THINKING = {"enable_thinking": True, "thinking": True}
# A chat with tools precedes one in this many of the other prompts.
TOOLS_EVERY = 4
# On a CPU, attention over a long KV cache would take longer than the linear layers, so a sequence
# is joined from passages of this many tokens. That would cut off reasoning and tool calls, so a
# model that has either writes whole sequences, as every model does on a GPU.
PASSAGE_TOKENS = 128
MAX_BATCH_SIZE = {"cpu": 128, "cuda": 1024}
# The KV cache gets this many bytes, or on a GPU up to this share of the memory after the weights.
MIN_KV_CACHE_BYTES, KV_CACHE_SHARE = 1 << 30, 0.4
# cuDNN's attention is excluded, because it builds a new graph for each length of the KV cache.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def bytes_to_generate(folder: Path, kind: str) -> int:
    """Return the least memory that generation takes. This reads only the config, not weights."""
    skeleton = build_skeleton(folder)
    skeleton.tie_weights()
    dtype = _working_dtype(skeleton, kind)
    return int(skeleton.num_parameters() * dtype.itemsize + MIN_KV_CACHE_BYTES)


def refuse_model_that_does_not_fit(folder: Path, device: str) -> None:
    target = device_kind(device)
    needed, (total, free) = bytes_to_generate(folder, target), device_memory(device)
    if needed > free:
        # Memory that other processes hold may be freed, so that case is a transient error.
        kind = Refusal if needed > total else Unavailable
        raise too_large_to_generate(needed, f"{target} has {decimal(free)} free", kind)


def generate_sequences(
    source: Path, tokenizer: Tokenizer, count: int, length: int, device: str, seed: int = SEED
) -> Iterator[list[int]]:
    """Yield seeded sequences without end, generating `count` of them at a time."""
    refuse_model_that_does_not_fit(source, device)
    model = _load(source, torch.device(device))
    refuse_unusable_weights(dict(model.named_parameters()))
    reasons, calls_tools = _abilities(tokenizer)
    is_whole = model.device.type != "cpu" or reasons or calls_tools
    per_sequence, passage = (1, length) if is_whole else _passages(tokenizer, length)
    prompts = _prompts(tokenizer, passage // 2, calls_tools, seed)
    rng = torch.Generator(model.device).manual_seed(seed)
    batch = _passages_per_batch(model, passage, model.device.type, device_memory(device).total)
    total = count * per_sequence
    while True:
        passages: list[list[int]] = []
        for done in range(0, total, batch):
            rows = min(batch, total - done)
            label = f"Generating calibration data ({done // batch + 1} of {-(-total // batch)})"
            passages += _generate_batch(model, tokenizer, prompts, rows, passage, rng, label)
        for first in range(0, total, per_sequence):
            opening, *others = passages[first : first + per_sequence]
            yield reduce(tokenizer.join, others, opening)[:length]


def _abilities(tokenizer: Tokenizer) -> tuple[bool, bool]:
    """Return whether the chat template has reasoning traces, and whether it has tools."""
    rng, with_trace = random.Random(SEED), {"role": "assistant", "content": "So.", TRACE: "Hm."}
    traced, with_tools = (
        _rendered(tokenizer, chat, add_generation_prompt=False)
        for chat in (Chat([{"role": "user", "content": "Why?"}, with_trace]), write_tool_chat(rng))
    )
    return bool(traced and "Hm." in traced.text), bool(
        with_tools and TOOLS not in with_tools.left_out
    )


def _passages(tokenizer: Tokenizer, length: int) -> tuple[int, int]:
    """Return how many passages make a sequence, and the length of each."""
    limit, start = min(length, PASSAGE_TOKENS), len(tokenizer.start)
    # This may leave a passage unused, but stored recipes remake to the same bytes only with it.
    return 1 + -(-(length - limit) // (limit - start)), limit


@torch.inference_mode()
def _generate_batch(
    model: Any,
    tokenizer: Tokenizer,
    prompts: Iterator[list[int]],
    rows: int,
    length: int,
    rng: torch.Generator,
    label: str,
) -> list[list[int]]:
    """Generate `rows` passages of `length` tokens as one batch.

    Every row advances one token a step, and is fed its prompt's tokens until they run out. A row
    whose answer ends continues with a new prompt. Unlike in `generate`, no row is ever padded.
    """
    stop_tokens = _stop_tokens(model, tokenizer)
    padding = {tokenizer.inner.pad_token_id, tokenizer.inner.unk_token_id} - stop_tokens - {None}
    pending_prompts = [deque(next(prompts)) for _ in range(rows)]
    passages = [[prompt.popleft()] for prompt in pending_prompts]
    kv_cache = None
    for _ in track(range(length - 1), label):
        last = torch.tensor([row[-1:] for row in passages], device=model.device)
        with _FastLinearMode(), sdpa_kernel(ATTENTION):
            output = model(input_ids=last, past_key_values=kv_cache, use_cache=True)
        kv_cache = output.past_key_values
        # An output head may be wider than the vocabulary.
        logits = output.logits[:, -1, : len(tokenizer.inner)]
        logits[:, [token for token in padding if token < logits.shape[1]]] = -torch.inf
        for row, prompt, token in zip(passages, pending_prompts, _sample(logits, rng), strict=True):
            if prompt:
                row.append(prompt.popleft())
                continue
            row.append(token)
            if token in stop_tokens:
                prompt.extend(tokenizer.join([], next(prompts)))
    return passages


class _FastLinearMode(TorchFunctionMode):
    """Routes bias-free linear layers through `linear`, which matters most for float32 on a CPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear or kwargs or len(args) < 3 or args[2] is not None:
            return call_natively(func, *args, **(kwargs or {}))
        return linear(args[0], args[1])


def _sample(logits: torch.Tensor, rng: torch.Generator) -> list[int]:
    top = logits.topk(min(TOP_K, logits.shape[1]))
    probabilities = top.values.float().softmax(-1)
    if not probabilities.isfinite().all():
        raise Refusal(
            "The original model's output is not finite, so it can't generate calibration data.",
            "Some layer overflows. Give --calibration a file, and calibration will name it.",
        )
    chosen = torch.multinomial(probabilities, 1, generator=rng)
    return top.indices.gather(1, chosen).flatten().tolist()


def _prompts(
    tokenizer: Tokenizer, max_tokens: int, with_tools: bool, seed: int = SEED
) -> Iterator[list[int]]:
    """Yield prompts in a seeded order: chats in the model's template, and plain-text openings."""
    rng = random.Random(seed)
    while True:
        for number, template in enumerate(rng.sample(PROMPTS, len(PROMPTS))):
            if with_tools and number % TOOLS_EVERY == 0:
                chat = write_tool_chat(rng, is_answered=number % (2 * TOOLS_EVERY) == 0)
                if ids := _as_request(tokenizer, chat, max_tokens):
                    yield ids
            text, ids = write_prompt(template, rng), None
            if template in REQUESTS:
                ids = _as_request(tokenizer, Chat([{"role": "user", "content": text}]), max_tokens)
            yield ids or tokenizer.encode(text, is_chat=False)[:max_tokens]


def _as_request(tokenizer: Tokenizer, chat: Chat, max_tokens: int) -> list[int] | None:
    """Return the tokens that ask for an answer, or None if they leave too little room for one."""
    rendered = _rendered(tokenizer, replace(chat, variables=THINKING), add_generation_prompt=True)
    ids = tokenizer.encode(rendered.text, is_chat=True) if rendered else []
    return ids if 0 < len(ids) <= 1.5 * max_tokens else None


def _rendered(tokenizer: Tokenizer, chat: Chat, add_generation_prompt: bool) -> Rendered | None:
    try:
        return tokenizer.render(chat, add_generation_prompt)
    except Unrenderable:
        return None


def _stop_tokens(model: Any, tokenizer: Tokenizer) -> set[int]:
    declared = model.generation_config.eos_token_id
    listed = declared if isinstance(declared, list) else [declared]
    return {token for token in (*listed, tokenizer.inner.eos_token_id) if token is not None}


def _load(source: Path, device: torch.device) -> Any:
    dtype = _working_dtype(build_skeleton(source), device.type)
    return load_whole(source, dtype=dtype, device_map=device)


def _working_dtype(model: Any, kind: str) -> torch.dtype:
    emulated = kind == "cpu" and is_emulated(torch.empty(0, dtype=model.dtype))
    return torch.float32 if emulated else model.dtype


def generation_workload(
    folder: Path, count: int, length: int, kind: str, memory: int
) -> tuple[int, int, int]:
    """Return the batch size, decoding steps and KV cache bytes of generation, for the estimator."""
    skeleton, passage = (
        build_skeleton(folder),
        min(length, PASSAGE_TOKENS) if kind == "cpu" else length,
    )
    skeleton.tie_weights()
    passages = count * -(-length // passage)
    rows = min(passages, _passages_per_batch(skeleton, passage, kind, memory))
    return rows, -(-passages // rows) * passage, rows * kv_cache_bytes(skeleton, passage)


def _passages_per_batch(model: Any, length: int, kind: str, memory: int) -> int:
    """Choose the batch size from total memory, not free memory, so that runs are reproducible."""
    spare = KV_CACHE_SHARE * (memory - model.get_memory_footprint())
    room = MIN_KV_CACHE_BYTES if kind == "cpu" else max(MIN_KV_CACHE_BYTES, int(spare))
    return batch_size(max(1, min(MAX_BATCH_SIZE[kind], room // kv_cache_bytes(model, length))))


def kv_cache_bytes(model: Any, length: int) -> int:
    config = model.config.get_text_config()
    heads = config.num_attention_heads
    head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = head_width * (getattr(config, "num_key_value_heads", None) or heads)
    return 2 * config.num_hidden_layers * length * width * model.dtype.itemsize
