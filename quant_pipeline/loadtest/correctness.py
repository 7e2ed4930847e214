"""Compare a server with the reference, by whichever signal the server gives."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from quant_pipeline.loadtest.agreement import (
    DISTANCE_RATIO,
    FLOORS,
    NOISE_RATIOS,
    Agreement,
    Distance,
    Measure,
    mean_at_most,
)
from quant_pipeline.loadtest.inputs import TrialSetup
from quant_pipeline.loadtest.simulation import Simulated
from quant_pipeline.runtime.driver import run_model
from quant_pipeline.runtime.layer import Overlays
from quant_pipeline.runtime.reference import Reference

SCORED_PROMPTS = 8
SCORED_LENGTH = 256
EMULATED_TOKENS = 1024
MEASURE: Measure = "log_probability"
# An answer of one token can be identified from its text. A longer one may tokenize differently.
GREEDY_PROMPTS = 96
GREEDY_LENGTH = 24
# A choice outside the reference's likeliest few counts as the last of them.
CANDIDATES = 100


def prompt_texts(setup: TrialSetup, count: int, length: int) -> Iterator[str]:
    """Windows of held-out text. Each starts elsewhere, so that no cached prefix serves it."""
    tokens = setup.held_out.flatten()
    for start in torch.linspace(0, len(tokens), count + 1).long()[:-1].tolist():
        window = tokens.roll(-start)[:length]
        yield setup.tokenizer.decode(window, skip_special_tokens=True).rstrip() or "A"


def scored_prompts(held_out: Tensor, emulated: bool) -> Tensor:
    prompts = held_out[:SCORED_PROMPTS, :SCORED_LENGTH]
    return prompts[: EMULATED_TOKENS // prompts.shape[1]] if emulated else prompts


def distance_from(
    simulated: Simulated, served: Tensor, emulated: bool, unrounded: Simulated | None = None
) -> Distance:
    """A GPU's kernels may round inputs in their own way, or not at all. `unrounded` allows it."""
    limit = NOISE_RATIOS["emulated" if emulated else "ran"] * mean_at_most(simulated.noise)
    if unrounded and not emulated:
        rounding = (simulated.log_probabilities - unrounded.log_probabilities).abs()
        limit = max(limit, DISTANCE_RATIO * mean_at_most(rounding))
    gaps = (simulated.log_probabilities - served).abs()
    return Distance(len(gaps), gaps.mean().item(), limit + (0 if emulated else FLOORS[MEASURE]))


def compare_log_probabilities(
    original: Simulated, planned: Simulated, served: Tensor, noise_limit: float
) -> Agreement:
    before, after = original.log_probabilities, planned.log_probabilities
    gaps = (gap.abs() for gap in (before - after, before - served, after - served))
    return Agreement.from_tokens(MEASURE, *gaps, noise_limit=noise_limit)


def greedy_prompts(setup: TrialSetup) -> list[str]:
    return list(prompt_texts(setup, GREEDY_PROMPTS, GREEDY_LENGTH))


@torch.no_grad()
def compare_greedy_choices(setup: TrialSetup, plan: Overlays, answers: Sequence[str]) -> Agreement:
    """`answers` holds the text of the engine's next token after each of `greedy_prompts`."""
    prompts = [torch.tensor(setup.tokenizer.encode(text)) for text in greedy_prompts(setup)]
    # The model is causal, so padding on the right changes nothing before it.
    reference = Reference.run(setup.model, pad_sequence(prompts, batch_first=True))

    def spell(token: int) -> str:
        return str(setup.tokenizer.decode([token], skip_special_tokens=True))

    regrets, sequences = [], reference.beside(run_model(setup.model, reference.tokens, plan))
    for prompt, answer, (_, *both) in zip(prompts, answers, sequences, strict=True):
        original, planned = (rows[len(prompt) - 1] for rows in both)
        choices = ((original, spell(int(planned.argmax()))), (original, answer), (planned, answer))
        regrets.append([_regret(judge, text, spell) for judge, text in choices])
    return Agreement.from_tokens("regret", *torch.tensor(regrets).T)


def _regret(log_probabilities: Tensor, text: str, spell: Callable[[int], str]) -> float:
    """How much less likely than the best token is the likeliest one that reads as `text`."""
    values, tokens = (part.tolist() for part in log_probabilities.topk(CANDIDATES))
    matches = (value for value, token in zip(values, tokens, strict=True) if spell(token) == text)
    return values[0] - next(matches, values[-1])
