"""Running anyone's checkpoint from its files, one layer at a time."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from quant_pipeline import rules
from quant_pipeline.checks.numbers import limits
from quant_pipeline.checks.numbers.against_source import compare_layers, compare_outside_layers
from quant_pipeline.checks.numbers.reader import DecodedLinear
from quant_pipeline.checks.numbers.simulation import (
    DecodedTensors,
    hidden_states,
    layer_overlay,
    probe_tokens,
    read_layer,
    rounded_like,
    token_error,
)
from quant_pipeline.checks.stored import StoredCheckpoint
from quant_pipeline.errors import Refusal
from quant_pipeline.findings import Finding
from quant_pipeline.formats.rounding import round_inputs
from quant_pipeline.models.driver import run_layers, run_model
from quant_pipeline.models.evaluation import compare
from quant_pipeline.models.layer import HiddenStates, Overlay
from quant_pipeline.models.reference import Reference
from quant_pipeline.models.streaming import StreamedModel

PROBE_LENGTH = 96


@torch.no_grad()
def check_numbers(
    checkpoint: StoredCheckpoint, source: Path | None, deep: bool, device: str
) -> list[Finding]:
    model = StreamedModel(checkpoint.folder, device, DecodedTensors(checkpoint))
    if source is None:
        return list(_run_alone(checkpoint, model))
    original = StreamedModel(source, device)
    if _outline(model) != _outline(original):
        raise Refusal("Its layers are not those of the source.", "")
    tokens = probe_tokens(original, PROBE_LENGTH)
    findings, rebased = compare_outside_layers(checkpoint, original)
    if rebased:
        message = "They differ from the source's, as after a rotation, so only logits are compared."
        findings.append(rules.FUNCTION_KEPT.info(", ".join(rebased), message))
    else:
        findings += compare_layers(checkpoint, model, original, tokens)
    if deep or rebased:
        findings += _compare_logits(checkpoint, model, original, tokens)
    return findings


def _outline(model: StreamedModel) -> set[tuple[str, str, int, int]]:
    linears = model.inventory.linears.values()
    return {(linear.name, linear.module, linear.rows, linear.columns) for linear in linears}


def _compare_logits(
    checkpoint: StoredCheckpoint, model: StreamedModel, original: StreamedModel, tokens: Tensor
) -> list[Finding]:
    run = _Run(checkpoint, model, tokens)
    if run.states is None:
        return run.findings
    expected = [want for _, want in Reference.run(original, tokens).beside()]
    rounded = run_model(
        original, tokens, lambda index: rounded_like(checkpoint, original.layer(index), True)
    )
    kl = compare(expected, model.log_probabilities(run.states), tokens).kl
    nearest = compare(expected, original.log_probabilities(rounded), tokens).kl
    message = (
        f"On {tokens.numel()} probe tokens, their KL from the source's is {kl:.3g}. "
        f"Nearest rounding in the same formats gives {nearest:.3g}."
    )
    if kl <= limits.KL_FACTOR * nearest + limits.KL_MARGIN:
        return [*run.findings, rules.ANSWERS_AGREE.info("logits", message)]
    return [*run.findings, rules.ANSWERS_AGREE.error("logits", message, "Quantize again.")]


def _run_alone(checkpoint: StoredCheckpoint, model: StreamedModel) -> Iterator[Finding]:
    """With nothing to compare to, only a wreck shows."""
    tokens = probe_tokens(model, PROBE_LENGTH)
    run = _Run(checkpoint, model, tokens)
    yield from run.findings
    if run.states is None:
        return
    got = list(model.log_probabilities(run.states))
    perplexity = compare(got, got, tokens).perplexity
    wrecked = not perplexity <= limits.WRECKED_PERPLEXITY
    for name, ratio in _odd_sizes(run.sizes):
        yield rules.PACKED_VALUES.finding(
            "error" if wrecked else "warning",
            name,
            f"Its weights are {ratio:.3g} times the size of the same linear's in other layers.",
        )
    message = f"Their perplexity on {tokens.numel()} probe tokens is {perplexity:.4g}."
    if not math.isfinite(perplexity):
        yield rules.ANSWERS_AGREE.error("logits", "They are not finite.")
    elif wrecked:
        yield rules.ANSWERS_AGREE.warning("logits", f"{message} A trained model's is far lower.")
    else:
        yield rules.ANSWERS_AGREE.info("logits", f"{message} Add --source to compare each layer.")


class _Run:
    """The files' own forward pass, with activations and the cache rounded as declared."""

    def __init__(self, checkpoint: StoredCheckpoint, model: StreamedModel, tokens: Tensor) -> None:
        self.findings: list[Finding] = []
        # The root mean square of each quantized weight.
        self.sizes: dict[str, float] = {}
        # The last layer's output, or None if some layer's was not finite.
        self.states: HiddenStates | None = None

        def overlays(index: int) -> Overlay:
            linears = read_layer(checkpoint, index, str(model.device))
            for name, linear in linears.items():
                self.sizes[name] = linear.weight.square().mean().sqrt().item()
            inputs = {name: partial(self._input, name, one) for name, one in linears.items()}
            return replace(layer_overlay(checkpoint, index, linears), inputs=dict(inputs))

        for index, states in enumerate(run_layers(model, tokens, overlays, "Running the files")):
            if not hidden_states(states).isfinite().all():
                message = "It is the first layer whose output is NaN or infinite."
                self.findings.append(rules.FUNCTION_KEPT.error(model.layer_name(index), message))
                return
        self.states = states

    def _input(self, name: str, linear: DecodedLinear, x: Tensor) -> Tensor:
        prepared = linear.prepare(x)
        rounded = round_inputs(prepared, linear.scheme.inputs, linear.input_scale)
        if (
            prepared.isfinite().all()
            and (error := token_error(prepared, rounded)) > limits.INPUT_TOLERANCE
        ):
            self.findings.append(
                rules.PACKED_VALUES.error(
                    name,
                    f"Its input scale doesn't fit its inputs, which rounding moves by {error:.0%}.",
                    "Calibrate again, and check whether the layout multiplies or divides by it.",
                )
            )
        return rounded


def _odd_sizes(sizes: dict[str, float]) -> Iterator[tuple[str, float]]:
    peers = defaultdict(list)
    roles = {name: re.sub(r"\.\d+\.", ".", name) for name in sizes}
    for name, size in sizes.items():
        peers[roles[name]].append(size)
    usual = {role: statistics.median(found) for role, found in peers.items() if len(found) > 2}
    for name, size in sizes.items():
        if (
            usual.get(roles[name])
            and not 1 / limits.ODD_SIZE < size / usual[roles[name]] < limits.ODD_SIZE
        ):
            yield name, size / usual[roles[name]]
