"""What the weights alone can settle: the changes that no fold or rounding explains."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from quant_pipeline.checkpoint.files import read_tensor
from quant_pipeline.checkpoint.tied_head import own_head
from quant_pipeline.inspector.numbers import limits
from quant_pipeline.inspector.numbers.simulation import as_unquantized
from quant_pipeline.inspector.stored import StoredCheckpoint, decoder_layer, natural_order
from quant_pipeline.models.decoding import read_plain
from quant_pipeline.runtime.layer import Layer
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding, Severity

# Unrelated matrices agree on this many signs to within about 0.02.
SAMPLED_SIGNS = 4096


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


def layer_changes(before: Layer, after: Layer) -> dict[str, Change]:
    return {
        name: Change.between(before.tensor(name), after.tensor(name))
        for name in sorted(before.views.keys() & after.views.keys(), key=natural_order)
        # Stacked experts are compared one by one, under their own names.
        if not (before.tensor(name).ndim == 3 and ".experts." in before.views[name].parameter)
        and before.tensor(name).shape == after.tensor(name).shape
    }


def compare_outside_layers(
    checkpoint: StoredCheckpoint, original: StreamedModel
) -> tuple[list[Finding], list[str]]:
    """Findings on what text never runs through, and the changed tensors that it does."""
    tensors, findings, changed = as_unquantized(checkpoint), [], []
    # A tower that is quantized may have been smoothed, and there is no input to run it on.
    has_folds = any(not decoder_layer(name) and "lm_head" not in name for name in checkpoint.known)
    for name, info in original.headers.items():
        if name not in tensors or (decoder_layer(name) and name in original.inventory.views):
            continue
        before, after = read_plain(info), tensors[name]
        if before.shape != after.shape:
            continue
        distance = Change.between(before, after).distance if _differ(before, after) else 0
        if distance <= limits.CAST:
            continue
        if name.endswith(("embed_tokens.weight", "model.norm.weight", "lm_head.weight")):
            changed.append(name)
        elif distance > limits.FAR or name.removesuffix(".weight") not in checkpoint.known:
            message = f"It is {distance:.0%} away from the source's."
            severity: Severity = "warning" if has_folds else "error"
            findings.append(rules.PACKED_VALUES.finding(severity, name, message))
    # A head that only one of the two stores takes the place of the other's embeddings.
    heads = {own_head(headers) for headers in (checkpoint.headers, original.headers)} - {None}
    changed += [n for n in heads if n and (n in tensors) != (n in original.headers)]
    return findings, changed


def wrong_shapes(checkpoint: StoredCheckpoint) -> Iterator[Finding]:
    """Loaders unpack int4 codes to the shape that is stored beside them. Our reader needs none."""
    for name, (linear, _) in checkpoint.known.items():
        if info := linear.tensors.get("weight_shape"):
            stated, held = tuple(read_tensor(info).tolist()), checkpoint.dimensions(name)
            if stated != held:
                message = f"It says {stated}, and the codes hold {held} values."
                yield rules.TENSORS_MATCH_SCHEME.error(f"{name}.weight_shape", message)


def _differ(before: Tensor, after: Tensor) -> bool:
    return before.dtype != after.dtype or not torch.equal(before, after)


def misplaced(before: Layer, after: Layer, changes: dict[str, Change]) -> Iterator[Finding]:
    """Matrices that have lost their own signs, and have another's. Folds by scales keep signs."""
    matrices = [name for name in changes if before.tensor(name).ndim == 2]
    lost = [name for name in matrices if changes[name].signs < limits.SIGNS_LOST]
    origins = {}
    for shape in dict.fromkeys(before.tensor(name).shape for name in lost):
        held, sources = (
            [n for n in of if before.tensor(n).shape == shape] for of in (lost, matrices)
        )
        got, known = _sampled_signs(after, held), _sampled_signs(before, sources)
        agreements, places = (got @ known.T / (got.abs() @ known.abs().T).clamp(min=1)).max(1)
        for name, agreement, place in zip(held, agreements, places, strict=True):
            if agreement > limits.SIGNS_KEPT:
                origins[name] = sources[place]
    for name, origin in origins.items():
        fix = "Export again, and save each weight under its own name."
        if origins.get(origin) != name:
            yield rules.PACKED_VALUES.error(name, f"It holds the source's {origin}.", fix)
        elif name < origin:
            message = "They are exchanged: each holds the other's values."
            yield rules.PACKED_VALUES.error(f"{name} and {origin}", message, fix)


def _sampled_signs(layer: Layer, names: list[str]) -> Tensor:
    size = layer.tensor(names[0]).numel()
    places = torch.randint(size, (SAMPLED_SIGNS,), generator=torch.Generator().manual_seed(0))
    return torch.stack([layer.tensor(n).take(places.to(layer.device)).sign() for n in names])


def lone_changes(checkpoint: StoredCheckpoint, changes: dict[str, Change]) -> Iterator[Finding]:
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
