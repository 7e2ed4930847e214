"""Text that the model writes itself, so that a first run needs no data set."""

import random
from collections import deque
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from rich.filesize import decimal
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from quant_pipeline.data.chats import Chat
from quant_pipeline.data.limits import too_large_to_write
from quant_pipeline.data.prompts import OPENINGS, REQUESTS, write_prompt
from quant_pipeline.data.templates import Unrenderable
from quant_pipeline.data.tokenizer import Tokenizer
from quant_pipeline.devices.attempts import batch_size
from quant_pipeline.devices.gpus import device_kind
from quant_pipeline.devices.memory import device_memory
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.models.arithmetic import is_emulated, linear
from quant_pipeline.models.finite import refuse_unusable_weights
from quant_pipeline.models.skeleton import build_skeleton
from quant_pipeline.models.source import load_whole
from quant_pipeline.progress import track

SEED = 0
TOP_K = 50
# A sequence is written as passages of this many tokens, side by side. On a CPU, attending to a
# long cache would take longer than the model's own products. On a GPU, a step takes about as long
# for hundreds of rows as for one, so the fewer steps the better.
PASSAGE_TOKENS = {"cpu": 128, "cuda": 512}
MOST_ROWS = {"cpu": 128, "cuda": 1024}
# What the cache needs at least. On a GPU it takes up to this share of what the weights leave.
CACHE_BYTES, CACHE_SHARE = 1 << 30, 0.4
# cuDNN's attention would make a new plan for each length of the cache.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def refuse_model_that_does_not_fit(folder: Path, device: str) -> None:
    """Needs only the config, so it can be asked before the weights are fetched."""
    skeleton, target = build_skeleton(folder), torch.device(device_kind(device))
    skeleton.tie_weights()
    weights = skeleton.num_parameters() * _working_dtype(skeleton, target).itemsize
    needed = weights + CACHE_BYTES
    total, free = device_memory(device)
    if needed > free:
        # Memory that others hold comes free, so the nightly run may try again.
        kind = Refusal if needed > total else Unavailable
        raise too_large_to_write(needed, f"{target} has {decimal(free)} free", kind)


def generate_sequences(
    source: Path, tokenizer: Tokenizer, count: int, length: int, device: str
) -> Iterator[list[int]]:
    """Seeded sequences, `count` at a time for as long as they are read."""
    refuse_model_that_does_not_fit(source, device)
    model = _load(source, torch.device(device))
    refuse_unusable_weights(dict(model.named_parameters()))
    passage = min(length, PASSAGE_TOKENS[model.device.type])
    # Each passage but the first gives up its start token.
    per_sequence = 1 + -(-(length - passage) // (passage - len(tokenizer.start)))
    prompts = _prompts(tokenizer, passage // 2)
    chance = torch.Generator(model.device).manual_seed(SEED)
    batch = _passages_at_once(model, passage, model.device.type, device_memory(device).total)
    total = count * per_sequence
    while True:
        passages: list[list[int]] = []
        for done in range(0, total, batch):
            rows = min(batch, total - done)
            label = f"Writing calibration text ({done // batch + 1} of {-(-total // batch)})"
            passages += _write(model, tokenizer, prompts, rows, passage, chance, label)
        for first in range(0, total, per_sequence):
            opening, *others = passages[first : first + per_sequence]
            yield reduce(tokenizer.join, others, opening)[:length]


@torch.inference_mode()
def _write(
    model: Any,
    tokenizer: Tokenizer,
    prompts: Iterator[list[int]],
    rows: int,
    length: int,
    chance: torch.Generator,
    label: str,
) -> list[list[int]]:
    """All rows advance a token a step, each on its prompt until that runs out.

    A row whose answer ends takes another prompt. Unlike in `generate`, no row is ever padded.
    """
    stops = _stop_tokens(model, tokenizer)
    padding = {tokenizer.inner.pad_token_id, tokenizer.inner.unk_token_id} - stops - {None}
    waiting = [deque(next(prompts)) for _ in range(rows)]
    written = [[prompt.popleft()] for prompt in waiting]
    cache = None
    for _ in track(range(length - 1), label):
        last = torch.tensor([row[-1:] for row in written], device=model.device)
        with _QuickLinears(), sdpa_kernel(ATTENTION):
            output = model(input_ids=last, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        # An output head may be wider than the vocabulary.
        logits = output.logits[:, -1, : len(tokenizer.inner)]
        logits[:, [token for token in padding if token < logits.shape[1]]] = -torch.inf
        for row, prompt, token in zip(written, waiting, _sample(logits, chance), strict=True):
            if prompt:
                row.append(prompt.popleft())
                continue
            row.append(token)
            if token in stops:
                prompt.extend(tokenizer.join([], next(prompts)))
    return written


class _QuickLinears(TorchFunctionMode):
    """Sends linear layers through `linear`, which a CPU needs most when it works in float32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear or kwargs or len(args) < 3 or args[2] is not None:
            return func(*args, **(kwargs or {}))
        return linear(args[0], args[1])


def _sample(logits: torch.Tensor, chance: torch.Generator) -> list[int]:
    top = logits.topk(min(TOP_K, logits.shape[1]))
    probabilities = top.values.float().softmax(-1)
    if not probabilities.isfinite().all():
        raise Refusal(
            "The original model's output is not finite, so it can't write calibration text.",
            "Some layer overflows. Give --calibration a file, and calibration will name it.",
        )
    chosen = torch.multinomial(probabilities, 1, generator=chance)
    return top.indices.gather(1, chosen).flatten().tolist()


def _prompts(tokenizer: Tokenizer, most_tokens: int) -> Iterator[list[int]]:
    """Requests through the chat template and openings of plain text, in a seeded order."""
    chance = random.Random(SEED)
    while True:
        for template in chance.sample(REQUESTS + OPENINGS, len(REQUESTS + OPENINGS)):
            text = write_prompt(template, chance)
            ids = _as_request(tokenizer, text) if template in REQUESTS else None
            if not ids or len(ids) > 1.5 * most_tokens:
                ids = tokenizer.encode(text, is_chat=False)[:most_tokens]
            yield ids


def _as_request(tokenizer: Tokenizer, text: str) -> list[int] | None:
    try:
        chat = tokenizer.render(Chat([{"role": "user", "content": text}]), True)
    except Unrenderable:
        return None
    return tokenizer.encode(chat.text, is_chat=True) if chat else None


def _stop_tokens(model: Any, tokenizer: Tokenizer) -> set[int]:
    declared = model.generation_config.eos_token_id
    listed = declared if isinstance(declared, list) else [declared]
    return {token for token in (*listed, tokenizer.inner.eos_token_id) if token is not None}


def _load(source: Path, device: torch.device) -> Any:
    dtype = _working_dtype(build_skeleton(source), device)
    return load_whole(source, dtype=dtype, device_map=device)


def _working_dtype(model: Any, device: torch.device) -> torch.dtype:
    emulated = is_emulated(torch.empty(0, dtype=model.dtype, device=device))
    return torch.float32 if emulated else model.dtype


def planned_writing(
    folder: Path, count: int, length: int, kind: str, memory: int
) -> tuple[int, int, int]:
    """For the estimator: the rows of a step, the steps, and the bytes of the cache."""
    skeleton, passage = build_skeleton(folder), min(length, PASSAGE_TOKENS[kind])
    skeleton.tie_weights()
    passages = count * -(-length // passage)
    rows = min(passages, _passages_at_once(skeleton, passage, kind, memory))
    return rows, -(-passages // rows) * passage, rows * _cache_bytes(skeleton, passage)


def _passages_at_once(model: Any, length: int, kind: str, memory: int) -> int:
    """It goes by total memory, so that a second run writes the same text."""
    spare = CACHE_SHARE * (memory - model.get_memory_footprint())
    room = CACHE_BYTES if kind == "cpu" else max(CACHE_BYTES, int(spare))
    return batch_size(max(1, min(MOST_ROWS[kind], room // _cache_bytes(model, length))))


def _cache_bytes(model: Any, length: int) -> int:
    config = model.config.get_text_config()
    heads = config.num_attention_heads
    head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = head_width * (getattr(config, "num_key_value_heads", None) or heads)
    return 2 * config.num_hidden_layers * length * width * model.dtype.itemsize
