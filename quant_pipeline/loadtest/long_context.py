"""Measure KL by position on a sequence as long as the served context, with its quantized KV cache.

The same tokens are also run in short windows. That tells harm which comes with length from text
that is merely harder.
"""

import logging
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from quant_pipeline.calibration.codes import Codes
from quant_pipeline.checkpoint.config import context_length, text_config
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.data.dataset import load_tokens, stored_parts
from quant_pipeline.devices.attempts import release_cached_memory
from quant_pipeline.inspector.files.kv_cache import attention_modules
from quant_pipeline.inspector.numbers.reader import read_cache_scales
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.loadtest.inputs import EngineTestSetup
from quant_pipeline.runtime.driver import each_layer
from quant_pipeline.runtime.evaluation import measure_tokens
from quant_pipeline.runtime.layer import Batch, HiddenStates, Overlay
from quant_pipeline.runtime.memory import has_room
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import PositionKl
from quant_pipeline.schema.findings import Finding, Outcome

logger = logging.getLogger(__name__)

# Without --context, a quantized KV cache is tested on this many times the data's sequence length.
DEFAULT_LENGTHS = 4
# Positions are grouped in ranges that double in size. This is the first range's.
FIRST_RANGE = 128
# The limit on a range's KL, as a multiple of the same tokens' KL in short windows, plus a floor.
KL_RATIO, KL_FLOOR = 2.0, 0.01
# Logits are computed for this many tokens at once.
HEAD_TOKENS = 1024
# The bytes for each pair of tokens: of a mask, and for each head, of eager attention's scores.
MASK_BYTES, SCORE_BYTES = 6, 12


def kl_by_position(kl: Tensor, positions: Tensor, length: int) -> list[PositionKl]:
    """Average tokens' KL over ranges of positions. A short last range joins the one before."""
    doubling = (FIRST_RANGE << power for power in range(length.bit_length()))
    edges = [0, *(edge for edge in doubling if 1.25 * edge <= length), length]
    ranges = (
        (start, end, (start <= positions) & (positions < end)) for start, end in pairwise(edges)
    )
    return [
        {"start": start, "end": end, "kl": kl[inside].mean().item()}
        for start, end, inside in ranges
        if inside.any()
    ]


def try_long_context(setup: EngineTestSetup, dataset: Path, checkpoint: Path) -> Outcome:
    """Run the long sequence, if the deployment calls for one that is longer than the data's."""
    window, wanted = setup.held_out.shape[1], _wanted_length(setup)
    if setup.rehearsal or wanted < 2 * window or not len(setup.held_out):
        return Outcome()
    length, ranges = wanted, []
    while length >= 2 * window:
        try:
            if has_room(_attention_bytes(setup.model, length), setup.model.device):
                ranges = _measure(setup, _long_sequence(setup, dataset, length), checkpoint)
                break
        except torch.OutOfMemoryError:
            logger.info("A sequence of %d tokens ran out of memory.", length)
        release_cached_memory()
        length //= 2
    findings = _check_growth(ranges, window, bool(setup.codes.spec.kv_cache))
    if length < wanted:
        message = (
            f"A sequence of {wanted:,} tokens doesn't fit in memory here, so KL was measured only "
            f"up to position {length if ranges else window:,}."
        )
        fix = "Score a long-context --task on a server, or run on a device with more memory."
        findings.append(rules.LONG_CONTEXT.unchecked("long sequences", message, fix))
    facts = {"kl_by_position": ranges} if ranges else {}
    return Outcome(facts, {"within_quality_limit": findings})


def _wanted_length(setup: EngineTestSetup) -> int:
    if setup.request.context or not setup.codes.spec.kv_cache:
        return setup.request.context or 0
    length = DEFAULT_LENGTHS * setup.held_out.shape[1]
    return min(length, context_length(read_config(setup.source)) or length)


def _attention_bytes(model: StreamedModel, length: int) -> int:
    """Return the memory that grows with the square of the length. A CPU can't catch running out."""
    config = text_config(read_config(model.folder))
    if model.skeleton.config._attn_implementation == "eager":
        return length**2 * (MASK_BYTES + SCORE_BYTES * config.get("num_attention_heads", 1))
    has_masks = any(config.get(key) for key in ("sliding_window", "attention_chunk_size"))
    return length**2 * MASK_BYTES * has_masks


def _long_sequence(setup: EngineTestSetup, dataset: Path, length: int) -> Tensor:
    """Join the data's sequences, those that nothing was fitted to first, and repeat them if few."""
    names = [name for name in ("search", "calibration") if name in stored_parts(dataset)]
    parts, images = (load_tokens(dataset, name) for name in names), setup.model.images
    others = [images.text_only(part) if images else part for part in parts]
    tokens = torch.cat([part.flatten() for part in (setup.held_out, *others)])
    return tokens.repeat(-(-length // len(tokens)))[:length]


@torch.no_grad()
def _measure(setup: EngineTestSetup, tokens: Tensor, checkpoint: Path) -> list[PositionKl]:
    model, window, files = setup.model, setup.held_out.shape[1], StoredCheckpoint(checkpoint)
    windows = tokens.repeat(2)[: -(-len(tokens) // window) * window].view(-1, window)
    originals = [model.embed(tokens[None]), model.embed(windows)]
    quantized = originals
    for layer in each_layer(model, f"Scoring {len(tokens):,} tokens in one sequence"):
        originals = [layer.run(states) for states in originals]
        with layer.with_overlay(_overlay(setup.codes, files, layer.index), in_place=True) as fitted:
            quantized = [fitted.run(states) for states in quantized]
    positions = torch.arange(len(tokens))
    in_one, in_windows = (
        kl_by_position(_token_kl(model, *pair)[: len(tokens)], positions, len(tokens))
        for pair in zip(originals, quantized, strict=True)
    )
    return [one | {"short_kl": short["kl"]} for one, short in zip(in_one, in_windows, strict=True)]


def _overlay(codes: Codes, files: StoredCheckpoint, index: int) -> Overlay:
    """Take the KV cache scales from the files, whose own checks run only a short text."""
    cached = attention_modules(files, index) if files.declared.kv_cache == "fp8" else []
    scales = {name: read_cache_scales(files, name) for name in cached}
    return replace(codes.overlay(index), cache_scales=scales)


def _token_kl(model: StreamedModel, original: HiddenStates, quantized: HiddenStates) -> Tensor:
    pieces = (model.log_probabilities(_in_pieces(states)) for states in (original, quantized))
    # KL doesn't depend on the next token, so any label will do.
    labels = torch.zeros(HEAD_TOKENS + 1, dtype=torch.long)
    pairs = zip(*pieces, strict=True)
    return torch.cat([measure_tokens(a, b, labels[: len(a) + 1])[0].cpu() for a, b in pairs])


def _in_pieces(states: HiddenStates) -> HiddenStates:
    """Cut sequences short for the output head, since a long one's logits fill tens of gigabytes."""
    pieces = [
        Batch(tokens[None], hidden[None], [])
        for batch in states
        for row, row_states in zip(batch.tokens, batch.hidden, strict=True)
        for tokens, hidden in zip(
            row.split(HEAD_TOKENS), row_states.split(HEAD_TOKENS), strict=True
        )
    ]
    return replace(states, batches=pieces)


def _check_growth(ranges: list[PositionKl], window: int, has_kv_cache: bool) -> list[Finding]:
    # The comparison is written so that NaN fails.
    grown = [one for one in ranges if not one["kl"] <= KL_RATIO * one["short_kl"] + KL_FLOOR]
    if not grown:
        return []
    worst = max(grown, key=lambda one: one["kl"] - one["short_kl"])
    message = (
        f"At positions {worst['start']:,} to {worst['end']:,} KL is {worst['kl']:.4g}, more than "
        f"{KL_RATIO:g} times the {worst['short_kl']:.4g} of the same tokens in sequences of "
        f"{window:,}."
    )
    fix = "Calibrate on longer sequences with --length, or keep attention at a higher precision."
    if has_kv_cache:
        fix = "Calibrate on longer sequences with --length, or leave out --kv-cache."
    return [rules.LONG_CONTEXT.error("long sequences", message, fix)]
