"""Compare a server with the reference, by log probabilities or else by greedy choices."""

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
from quant_pipeline.loadtest.inputs import EngineTestSetup
from quant_pipeline.loadtest.simulation import Simulated
from quant_pipeline.runtime.driver import run_model
from quant_pipeline.runtime.layer import Overlays
from quant_pipeline.runtime.reference import Reference

SCORED_PROMPTS = 8
SCORED_LENGTH = 256
EMULATED_TOKENS = 1024
MEASURE: Measure = "log_probability"
# Each greedy answer is one token, which its text identifies. Longer text may tokenize differently.
GREEDY_PROMPTS = 96
GREEDY_LENGTH = 24
# A choice outside the reference's top CANDIDATES tokens is scored as the least likely of them.
CANDIDATES = 100


def prompt_texts(setup: EngineTestSetup, count: int, length: int) -> Iterator[str]:
    """Yield windows of held-out text. Each has a different start, to defeat prefix caching."""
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
    """Measure a server's distance from the simulation, with a limit from the simulated noise.

    A GPU's kernels may quantize activations in their own way, or not at all. Passing `unrounded`,
    the simulation without activation quantization, loosens the limit to allow for that.
    """
    limit = NOISE_RATIOS["emulated" if emulated else "ran"] * mean_at_most(simulated.noise)
    if unrounded and not emulated:
        rounding = (simulated.log_probabilities - unrounded.log_probabilities).abs()
        limit = max(limit, DISTANCE_RATIO * mean_at_most(rounding))
    gaps = (simulated.log_probabilities - served).abs()
    return Distance(len(gaps), gaps.mean().item(), limit + (0 if emulated else FLOORS[MEASURE]))


def compare_log_probabilities(
    original: Simulated, calibrated: Simulated, served: Tensor, noise_limit: float
) -> Agreement:
    before, after = original.log_probabilities, calibrated.log_probabilities
    gaps = (gap.abs() for gap in (before - after, before - served, after - served))
    return Agreement.from_tokens(MEASURE, *gaps, noise_limit=noise_limit)


def greedy_prompts(setup: EngineTestSetup) -> list[str]:
    return list(prompt_texts(setup, GREEDY_PROMPTS, GREEDY_LENGTH))


@torch.no_grad()
def compare_greedy_choices(
    setup: EngineTestSetup, overlays: Overlays, answers: Sequence[str]
) -> Agreement:
    """Compare an engine's greedy choices with the calibrated model's, by their regret.

    `answers` holds the text of the engine's next token after each of `greedy_prompts`.
    """
    prompts = [torch.tensor(setup.tokenizer.encode(text)) for text in greedy_prompts(setup)]
    # The model is causal, so padding on the right changes nothing before it.
    reference = Reference.run(setup.model, pad_sequence(prompts, batch_first=True))

    def decode(token: int) -> str:
        return str(setup.tokenizer.decode([token], skip_special_tokens=True))

    regrets, sequences = [], reference.beside(run_model(setup.model, reference.tokens, overlays))
    for prompt, answer, (_, *both) in zip(prompts, answers, sequences, strict=True):
        original, calibrated = (rows[len(prompt) - 1] for rows in both)
        choices = (
            (original, decode(int(calibrated.argmax()))),
            (original, answer),
            (calibrated, answer),
        )
        regrets.append([_regret(judge, text, decode) for judge, text in choices])
    return Agreement.from_tokens("regret", *torch.tensor(regrets).T)


def _regret(log_probabilities: Tensor, text: str, decode: Callable[[int], str]) -> float:
    """Return the gap in log probability from the best token to the best that decodes to `text`."""
    values, tokens = (part.tolist() for part in log_probabilities.topk(CANDIDATES))
    matches = (value for value, token in zip(values, tokens, strict=True) if decode(token) == text)
    return values[0] - next(matches, values[-1])
