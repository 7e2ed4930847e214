"""Run a checkpoint from its files, one layer at a time, for `check --deep` and `--source`."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from quant_pipeline.errors import Refusal
from quant_pipeline.inspector.guard import guarded
from quant_pipeline.inspector.numbers import limits
from quant_pipeline.inspector.numbers.against_source import Comparison
from quant_pipeline.inspector.numbers.changes import compare_outside_layers, wrong_shapes
from quant_pipeline.inspector.numbers.forward_pass import ForwardPass
from quant_pipeline.inspector.numbers.simulation import (
    as_unquantized,
    head_rounded_like,
    probe_tokens,
    rounded_like,
)
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.runtime.driver import run_model
from quant_pipeline.runtime.evaluation import compare
from quant_pipeline.runtime.reference import Reference
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding

PROBE_LENGTH = 96


@torch.no_grad()
def check_numbers(
    checkpoint: StoredCheckpoint, source: Path | None, deep: bool, device: str
) -> Iterator[Finding]:
    yield from guarded(wrong_shapes, checkpoint)
    model = StreamedModel(checkpoint.folder, device, as_unquantized(checkpoint))
    if source is None:
        yield from _run_alone(checkpoint, model)
        return
    original = StreamedModel(source, device)
    if _outline(model) != _outline(original):
        raise Refusal("Its layers are not those of the source.", "")
    tokens = probe_tokens(original, PROBE_LENGTH)
    findings = guarded(_compare_layers, checkpoint, model, original, tokens)
    yield from findings
    # An info finding from `_compare_layers` means rotated embeddings, which only logits can judge.
    if deep or any(finding.severity == "info" for finding in findings):
        yield from guarded(_compare_logits, checkpoint, model, original, tokens)


def _compare_layers(
    checkpoint: StoredCheckpoint, model: StreamedModel, original: StreamedModel, tokens: Tensor
) -> Iterator[Finding]:
    findings, changed = compare_outside_layers(checkpoint, original)
    yield from findings
    layers = Comparison(checkpoint, model, original, tokens)
    # If the embeddings were rotated, so were the layers, and the source's activations don't fit.
    if layers.findings and any("embed_tokens" in name for name in changed):
        message = (
            "These tensors differ from the source's, as they would after a rotation, so only the "
            "logits are compared."
        )
        yield rules.FUNCTION_KEPT.info(", ".join(changed), message)
        yield from (f for f in layers.findings if f.rule == rules.UNEXPECTED_ERROR.id)
    else:
        yield from layers.findings
        yield from layers.ends(changed) if changed else ()


def _outline(model: StreamedModel) -> set[tuple[str, str, int, int]]:
    linears = model.inventory.linears.values()
    return {(linear.name, linear.module, linear.rows, linear.columns) for linear in linears}


def _compare_logits(
    checkpoint: StoredCheckpoint, model: StreamedModel, original: StreamedModel, tokens: Tensor
) -> list[Finding]:
    run = ForwardPass(checkpoint, model, tokens)
    if run.states is None:
        return run.findings
    expected = [reference for _, reference in Reference.run(original, tokens).beside()]
    rtn_states = run_model(
        original, tokens, lambda index: rounded_like(checkpoint, original.layer(index), True)
    )
    kl = compare(expected, model.log_probabilities(run.states), tokens).kl
    rtn_states = replace(rtn_states, head=head_rounded_like(checkpoint, original))
    rtn_kl = compare(expected, original.log_probabilities(rtn_states), tokens).kl
    message = (
        f"On {tokens.numel()} probe tokens, the KL divergence from the source is {kl:.3g}. "
        f"RTN in the same formats gives {rtn_kl:.3g}."
    )
    # If almost nothing is quantized, RTN's KL is near zero, so also allow for a 16-bit cast's
    # error.
    cast = compare(
        expected, [(logits * (1 + limits.CAST)).log_softmax(-1) for logits in expected], tokens
    )
    if kl <= limits.KL_FACTOR * max(rtn_kl, cast.kl):
        return [*run.findings, rules.ANSWERS_AGREE.info("logits", message)]
    return [*run.findings, rules.ANSWERS_AGREE.error("logits", message, "Quantize again.")]


def _run_alone(checkpoint: StoredCheckpoint, model: StreamedModel) -> Iterator[Finding]:
    """Run the checkpoint without its source, which can reveal only gross damage."""
    tokens = probe_tokens(model, PROBE_LENGTH)
    run = ForwardPass(checkpoint, model, tokens)
    yield from run.findings
    if run.states is None:
        return
    log_probs = list(model.log_probabilities(run.states))
    perplexity = compare(log_probs, log_probs, tokens).perplexity
    is_broken = not perplexity <= limits.WRECKED_PERPLEXITY
    for name, ratio in _odd_sizes(run.sizes):
        yield rules.PACKED_VALUES.finding(
            "error" if is_broken else "warning",
            name,
            f"This layer's weights are {ratio:.3g} times as large as its counterparts' in other "
            "decoder layers.",
        )
    message = f"The perplexity on {tokens.numel()} probe tokens is {perplexity:.4g}."
    if not math.isfinite(perplexity):
        yield rules.ANSWERS_AGREE.error("logits", "The logits are not finite.")
    elif is_broken:
        yield rules.ANSWERS_AGREE.warning("logits", f"{message} A trained model's is far lower.")
    else:
        yield rules.ANSWERS_AGREE.info("logits", f"{message} Add --source to compare each layer.")


def _odd_sizes(sizes: dict[str, float]) -> Iterator[tuple[str, float]]:
    """Yield the layers whose weights are far larger or smaller than in other decoder layers."""
    peers = defaultdict(list)
    roles = {name: re.sub(r"\.\d+\.", ".", name) for name in sizes}
    for name, size in sizes.items():
        peers[roles[name]].append(size)
    medians = {role: statistics.median(found) for role, found in peers.items() if len(found) > 2}
    for name, size in sizes.items():
        if (
            medians.get(roles[name])
            and not 1 / limits.ODD_SIZE < size / medians[roles[name]] < limits.ODD_SIZE
        ):
            yield name, size / medians[roles[name]]
