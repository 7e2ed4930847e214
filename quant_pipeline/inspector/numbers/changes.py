"""Compare weights with the source's, to find changes that no fold or quantization explains."""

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

# With this many sampled signs, the agreement of unrelated matrices is within about 0.02 of zero.
SAMPLED_SIGNS = 4096


@dataclass(frozen=True)
class Change:
    """A tensor's relative distance from the source's, and their signs' agreement (-1 to 1)."""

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
        if not (len(before.shape(name)) == 3 and ".experts." in before.views[name].parameter)
        and before.shape(name) == after.shape(name)
    }


def compare_outside_layers(
    checkpoint: StoredCheckpoint, original: StreamedModel
) -> tuple[list[Finding], list[str]]:
    """Compare the tensors outside the decoder layers with the source's.

    Returns findings for those that a text prompt never uses, such as a vision encoder's, and the
    names of the changed embeddings, final norm and head, which the caller judges by running them.
    """
    tensors, findings, changed = as_unquantized(checkpoint), [], []
    # A quantized vision encoder may have had scales folded in, and we have no image to run it on.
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
            message = f"This tensor differs from the source's by {distance:.0%}."
            severity: Severity = "warning" if has_folds else "error"
            findings.append(rules.PACKED_VALUES.finding(severity, name, message))
    # If only one model stores a head, the other uses its embeddings, so the head has changed.
    heads = {own_head(headers) for headers in (checkpoint.headers, original.headers)} - {None}
    changed += [n for n in heads if n and (n in tensors) != (n in original.headers)]
    return findings, changed


def wrong_shapes(checkpoint: StoredCheckpoint) -> Iterator[Finding]:
    """Check `weight_shape`, which loaders use to unpack int4 codes but our own reader ignores."""
    for name, (linear, _) in checkpoint.known.items():
        if info := linear.tensors.get("weight_shape"):
            stated, actual = tuple(read_tensor(info).tolist()), checkpoint.dimensions(name)
            if stated != actual:
                message = f"The stored shape is {stated}, but the codes unpack to {actual}."
                yield rules.TENSORS_MATCH_SCHEME.error(f"{name}.weight_shape", message)


def _differ(before: Tensor, after: Tensor) -> bool:
    return before.dtype != after.dtype or not torch.equal(before, after)


def misplaced(before: Layer, after: Layer, changes: dict[str, Change]) -> Iterator[Finding]:
    """Report matrices that were saved under another matrix's name.

    Quantization and folded scales keep signs, so the signs identify which matrix is which.
    """
    matrices = [name for name in changes if len(before.shape(name)) == 2]
    lost = [name for name in matrices if changes[name].signs < limits.SIGNS_LOST]
    origins = {}
    for shape in dict.fromkeys(before.shape(name) for name in lost):
        suspects, sources = (
            [n for n in names if before.shape(n) == shape] for names in (lost, matrices)
        )
        signs, source_signs = _sampled_signs(after, suspects), _sampled_signs(before, sources)
        agreements, places = (
            signs @ source_signs.T / (signs.abs() @ source_signs.abs().T).clamp(min=1)
        ).max(1)
        for name, agreement, place in zip(suspects, agreements, places, strict=True):
            if agreement > limits.SIGNS_KEPT:
                origins[name] = sources[place]
    for name, origin in origins.items():
        fix = "Export again, and save each weight under its own name."
        if origins.get(origin) != name:
            yield rules.PACKED_VALUES.error(
                name, f"This tensor holds the values of the source's {origin}.", fix
            )
        elif name < origin:
            message = "These tensors are swapped: each holds the other's values."
            yield rules.PACKED_VALUES.error(f"{name} and {origin}", message, fix)


def _sampled_signs(layer: Layer, names: list[str]) -> Tensor:
    size = layer.shape(names[0]).numel()
    places = torch.randint(size, (SAMPLED_SIGNS,), generator=torch.Generator().manual_seed(0))
    return torch.stack([layer.tensor(n).take(places.to(layer.device)).sign() for n in names])


def lone_changes(checkpoint: StoredCheckpoint, changes: dict[str, Change]) -> Iterator[Finding]:
    """Report a large change to a quantized weight that no other tensor could compensate for.

    A transform that preserves the layer's function changes at least two tensors.
    """
    quantized = {name for name in changes if name.removesuffix(".weight") in checkpoint.known}
    moved = [
        n
        for n, change in changes.items()
        if change.distance > (limits.FAR / 2 if n in quantized else limits.CAST)
    ]
    for name in (name for name in moved if name in quantized):
        change, parent = changes[name], name.rsplit(".", 2)[0]
        siblings = [changes[n] for n in moved if n != name and n.startswith(f"{parent}.")]
        if change.signs < limits.SIGNS_LOST and all(
            other.signs > limits.SIGNS_KEPT for other in siblings
        ):
            yield rules.PACKED_VALUES.error(
                name, "This weight dequantizes to values unrelated to the source's."
            )
        elif change.distance > limits.FAR and moved == [name]:
            yield rules.PACKED_VALUES.error(
                name,
                "This weight dequantizes to values that differ from the source's by "
                f"{change.distance:.0%}.",
            )
