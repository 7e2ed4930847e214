"""Compare a server with the reference, by whichever signal the server gives."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from quant_pipeline.engines.agreement import Agreement
from quant_pipeline.engines.bench import Bench
from quant_pipeline.engines.reference import Overlays, Reference

SCORED_PROMPTS = 8
SCORED_LENGTH = 256
# An answer of one token can be identified from its text. A longer one may tokenize differently.
GREEDY_PROMPTS = 96
GREEDY_LENGTH = 24
# A choice outside the reference's likeliest few counts as the last of them.
CANDIDATES = 100


def prompt_texts(bench: Bench, count: int, length: int) -> Iterator[str]:
    """Windows of held-out text. Each starts elsewhere, so that no cached prefix serves it."""
    tokens = bench.held_out.flatten()
    for start in torch.linspace(0, len(tokens), count + 1).long()[:-1].tolist():
        window = tokens.roll(-start)[:length]
        yield bench.tokenizer.decode(window, skip_special_tokens=True).rstrip() or "A"


def scored_prompts(bench: Bench) -> Tensor:
    return bench.held_out[:SCORED_PROMPTS, :SCORED_LENGTH]


@torch.no_grad()
def compare_log_probabilities(
    bench: Bench, plan: Overlays, scores: Sequence[Sequence[float]]
) -> Agreement:
    """`scores` holds the engine's log probabilities of `scored_prompts`, less each first token."""
    reference = Reference.run(bench.model, plan, scored_prompts(bench))
    columns = [
        torch.stack([rows[:-1].gather(1, tokens[1:, None].to(rows.device))[:, 0] for rows in both])
        for tokens, *both in reference.sequences()
    ]
    original, planned = torch.cat(columns, dim=1).cpu()
    served = torch.tensor(scores).flatten()
    gaps = (original - planned, original - served, planned - served)
    return Agreement.from_tokens("log_probability", *(gap.abs() for gap in gaps))


def greedy_prompts(bench: Bench) -> list[str]:
    return list(prompt_texts(bench, GREEDY_PROMPTS, GREEDY_LENGTH))


@torch.no_grad()
def compare_greedy_choices(bench: Bench, plan: Overlays, answers: Sequence[str]) -> Agreement:
    """`answers` holds the text of the engine's next token after each of `greedy_prompts`."""
    prompts = [torch.tensor(bench.tokenizer.encode(text)) for text in greedy_prompts(bench)]
    # The model is causal, so padding on the right changes nothing before it.
    reference = Reference.run(bench.model, plan, pad_sequence(prompts, batch_first=True))

    def spell(token: int) -> str:
        return str(bench.tokenizer.decode([token], skip_special_tokens=True))

    regrets = []
    for prompt, answer, (_, *both) in zip(prompts, answers, reference.sequences(), strict=True):
        original, planned = (rows[len(prompt) - 1] for rows in both)
        choices = ((original, spell(int(planned.argmax()))), (original, answer), (planned, answer))
        regrets.append([_regret(judge, text, spell) for judge, text in choices])
    return Agreement.from_tokens("regret", *torch.tensor(regrets).T)


def _regret(log_probabilities: Tensor, text: str, spell: Callable[[int], str]) -> float:
    """How much less likely than the best token is the likeliest one that reads as `text`."""
    values, tokens = (part.tolist() for part in log_probabilities.topk(CANDIDATES))
    matches = (value for value, token in zip(values, tokens, strict=True) if spell(token) == text)
    return values[0] - next(matches, values[-1])
