"""Decide how a task's answers are generated: the sampling settings, and the cap on their length."""

from pathlib import Path
from typing import Any

from quant_pipeline.checkpoint.files import read_object

# Each sampling setting, with the value that turns it off. transformers' default `top_k` of 50 is
# left out, as servers leave it out.
PLAIN_SAMPLING = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
# Without --context, a reasoning model gets this many tokens on top of a task's own cap.
REASONING_TOKENS = {"cuda": 32_768, "cpu": 1024}
# An item is left out if the context has less room than this for its answer, or than its cap.
MIN_ANSWER_TOKENS = 32
# Prompts' lengths are rounded up to this share of the context, so that many prompts have the same
# cap and can be generated in one batch.
LENGTH_STEP = 1 / 64


def sampling_settings(folder: Path, must_sample: bool) -> dict[str, Any]:
    """Return the model's own sampling settings, or none to leave the choice to each task.

    Like a server, this samples if generation_config.json has a temperature but no `do_sample`.
    """
    file = folder / "generation_config.json"
    config = read_object(file) if file.is_file() else {}
    own = {name: config[name] for name in PLAIN_SAMPLING if config.get(name) is not None}
    samples = config.get("do_sample", bool(own.keys() - {"repetition_penalty"}))
    if samples and own.get("temperature") != 0:
        return {"do_sample": True, **PLAIN_SAMPLING, **own, "top_k": max(0, own.get("top_k", 0))}
    return {"do_sample": True, **PLAIN_SAMPLING} if must_sample else {}


def room_after(prompt_tokens: int, context: int) -> int:
    """Return how many tokens can follow a prompt. SGLang rejects a request that fills a context."""
    step = max(1, int(LENGTH_STEP * context))
    return context - 1 - -(-prompt_tokens // step) * step
