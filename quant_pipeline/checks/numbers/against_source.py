"""Whether each layer of anyone's checkpoint is still the source's.

Good quantizers rescale, permute and rotate weights in ways that cancel out, so weights that
differ prove nothing. What a layer computes is compared instead, on the source's own inputs, with
nearest rounding as the yardstick. Weights settle only what no such change can explain.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quant_pipeline import rules
from quant_pipeline.checkpoint.files import read_tensor
from quant_pipeline.checks.numbers import limits
from quant_pipeline.checks.numbers.layer_outputs import LayerOutputs
from quant_pipeline.checks.numbers.simulation import DecodedTensors, rounded_like, token_error
from quant_pipeline.checks.stored import StoredCheckpoint, decoder_layer, natural_order
from quant_pipeline.findings import Finding, Severity
from quant_pipeline.models.driver import each_layer
from quant_pipeline.models.streaming import StreamedModel


@dataclass(frozen=True)
class Change:
    distance: float
    signs: float

    @classmethod
    def between(cls, before: Tensor, after: Tensor) -> "Change":
        before, after = before.float(), after.float()
        distance = (after - before).norm() / before.norm().clamp(min=1e-20)
        signs = before.sign() * after.sign()
        agreement = signs.sum() / signs.abs().sum().clamp(min=1)
        return cls(distance.nan_to_num(torch.inf).item(), agreement.item())


def compare_outside_layers(
    checkpoint: StoredCheckpoint, original: StreamedModel
) -> tuple[list[Finding], list[str]]:
    """Findings on what text never runs through, and the changed tensors that it does."""
    tensors, findings, changed = DecodedTensors(checkpoint), [], []
    # A tower that is quantized may have been smoothed, and there is no input to run it on.
    has_folds = any(not decoder_layer(name) and "lm_head" not in name for name in checkpoint.known)
    for name, info in original.headers.items():
        if name not in tensors or (decoder_layer(name) and name in original.inventory.views):
            continue
        before, after = read_tensor(info), tensors[name]
        if before.shape != after.shape or torch.equal(before.to(after.dtype), after):
            continue
        distance = Change.between(before, after).distance
        if distance <= (
            limits.FAR if name.removesuffix(".weight") in checkpoint.known else limits.CAST
        ):
            continue
        if name.endswith(("embed_tokens.weight", "model.norm.weight", "lm_head.weight")):
            changed.append(name)
        else:
            message = f"It is {distance:.0%} away from the source's."
            severity: Severity = "warning" if has_folds else "error"
            findings.append(rules.PACKED_VALUES.finding(severity, name, message))
    return findings, changed


def compare_layers(
    checkpoint: StoredCheckpoint, model: StreamedModel, original: StreamedModel, tokens: Tensor
) -> list[Finding]:
    """Findings in the order of the layers, so the first names where things go wrong."""
    findings: list[Finding] = []
    coarsest = 0.0
    (batch,) = original.embed(tokens.view(1, -1))
    batch = replace(batch, hidden=batch.hidden.float())
    for layer in each_layer(original, "Comparing layers"):
        before, after = layer.in_float32(), model.layer(layer.index).in_float32()
        changes = {
            name: Change.between(before.tensor(name), after.tensor(name))
            for name in sorted(before.views.keys() & after.views.keys(), key=natural_order)
            if before.tensor(name).ndim < 3
            and before.tensor(name).shape == after.tensor(name).shape
        }
        untouched = {name for name, change in changes.items() if change.distance <= limits.CAST}
        rounded = before.with_overlay(rounded_like(checkpoint, before, activations=False))
        expected, nearest, got = (
            LayerOutputs(one, batch, untouched) for one in (before, rounded, after)
        )
        usual = {p: token_error(want, nearest.outputs[p]) for p, want in expected.outputs.items()}
        # A wide layer in a mix may be fitted to cancel the error of the narrow ones before it.
        coarsest = max(coarsest, usual[before.name])
        for part in usual:
            if f"{part}.weight" not in untouched:
                usual[part] = max(usual[part], limits.INHERITED * coarsest)
        findings += list(_lone_changes(checkpoint, changes)) or _first_wrong_output(
            checkpoint, changes, expected.outputs, usual, got.outputs
        )
        batch = replace(batch, hidden=expected.hidden)
    return findings


def _lone_changes(checkpoint: StoredCheckpoint, changes: dict[str, Change]) -> Iterator[Finding]:
    """A change that keeps the function takes two tensors: one makes it, and another undoes it."""
    quantized = {name for name in changes if name.removesuffix(".weight") in checkpoint.known}
    moved = [
        n
        for n, one in changes.items()
        if one.distance > (limits.FAR / 2 if n in quantized else limits.CAST)
    ]
    for name in (name for name in moved if name in quantized):
        change, parent = changes[name], name.rsplit(".", 2)[0]
        siblings = [changes[n] for n in moved if n != name and n.startswith(f"{parent}.")]
        if change.signs < limits.SIGNS_LOST and all(
            other.signs > limits.SIGNS_KEPT for other in siblings
        ):
            yield rules.PACKED_VALUES.error(name, "It decodes to values unrelated to the source's.")
        elif change.distance > limits.FAR and moved == [name]:
            yield rules.PACKED_VALUES.error(
                name, f"It decodes to values {change.distance:.0%} away from the source's."
            )


def _first_wrong_output(
    checkpoint: StoredCheckpoint,
    changes: dict[str, Change],
    expected: dict[str, Tensor],
    usual: dict[str, float],
    got: dict[str, Tensor],
) -> list[Finding]:
    refolded = [
        name
        for name, change in changes.items()
        if change.distance > limits.CAST and name.removesuffix(".weight") not in checkpoint.known
    ]
    for part, output in expected.items():
        error = token_error(output, got[part])
        if error <= limits.OUTPUT_FACTOR * usual[part] + limits.OUTPUT_MARGIN:
            continue
        message = (
            f"Its output is {error:.0%} off the source's; rounding explains {usual[part]:.0%}."
        )
        if refolded:
            cause = f"What was folded into {' or '.join(refolded[:3])} is not undone."
            return [rules.FUNCTION_KEPT.error(part, f"{message} {cause}")]
        worst = max(changes, key=lambda name: (name.startswith(part), changes[name].distance))
        return [rules.PACKED_VALUES.error(part, f"{message} {worst} has moved the furthest.")]
    return []
