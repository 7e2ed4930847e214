"""Resolve `--format`, `--layer` and `--exclude` into the format requested for each linear layer."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from quant_pipeline.checkpoint.names import experts_name
from quant_pipeline.formats import SOURCE
from quant_pipeline.formats.pins import ENDS, HEAD, ROLES, Pin
from quant_pipeline.models.inventory import Inventory, Linear
from quant_pipeline.models.token_mixers import without_numbers
from quant_pipeline.planning.patterns import Named, advice_for, unmatched_patterns
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding
from quant_pipeline.schema.request import Request

RULE = rules.LAYERS_QUANTIZED


@dataclass(frozen=True)
class Assignment:
    # For each linear layer: the last `--layer` pin that matches any member of its fused group.
    pins: dict[str, Pin]
    head: str | None
    warnings: list[Finding]


def assign(request: Request, named: Named, inventory: Inventory) -> Assignment:
    by_group: dict[str, Pin] = {}
    by_name: dict[str, Pin] = {}
    head = None
    for pin in request.pins:
        if pin.which in (HEAD, inventory.head.name):
            head = None if pin.format == SOURCE else pin.format
        elif pin.within_mtp is None:
            linears = named(pin.which)
            by_name |= {linear.name: pin for linear in linears}
            by_group |= {linear.group: pin for linear in linears}
    grouped = (linear for linear in inventory.linears.values() if linear.group in by_group)
    pins = {linear.name: by_group[linear.group] for linear in grouped}
    # Warn once for each pin that also changes other members of a fused group.
    spread = {
        pin: name
        # A linear layer whose own pin was overridden sorts last, so the warning names that one.
        for name, pin in sorted(pins.items(), key=lambda item: item[0] in by_name)
        if (by_name[name].format if name in by_name else request.format) != pin.format
    }
    warnings = [
        RULE.warning(
            f"--layer {pin}",
            f"It also applies to {without_numbers(name)}, because engines fuse that layer with "
            "a layer that the pattern names.",
            "Fused projections always share a scheme, and so do a layer's routed experts.",
        )
        for pin, name in spread.items()
    ]
    heads = [inventory.head, replace(inventory.head, name=HEAD)] if head else []
    if any(matching(glob, heads) for glob in request.exclude):
        head = None
    # Other unmatched patterns are refused earlier, in `preflight/mistakes.py`. Only those from a
    # recipe, or shared by a watch list's entries, get this far.
    unused = "It matches no linear layer of the decoder, so it is unused."
    warnings += [
        RULE.warning(pattern.typed, unused, advice_for(pattern, named, inventory))
        for pattern in unmatched_patterns(request, named, inventory)
    ]
    return Assignment(pins, head, warnings)


def linears_named(inventory: Inventory, which: str) -> list[Linear]:
    """Return the linear layers that a `--layer` selector names: a role, a layer range or a glob."""
    linears = [linear for linear in inventory.linears.values() if not linear.kept]
    if end := ENDS.fullmatch(which):
        layers, count = range(inventory.layer_count), int(end[2])
        chosen = layers[:count] if end[1] == "first" else layers[-count:]
        return [linear for linear in linears if linear.layer in chosen]
    if which not in ROLES:
        return matching(which, linears)
    if which == "experts":
        return [linear for linear in linears if is_routed(linear)]
    mixers = inventory.token_mixers
    attention = {linear.name for linear in linears if without_numbers(linear.module) in mixers}
    if which == "shared_experts":
        sparse = {linear.layer for linear in linears if is_routed(linear)}
        linears = [linear for linear in linears if linear.layer in sparse and not is_routed(linear)]
    return [linear for linear in linears if (linear.name in attention) == (which == "attention")]


def is_routed(linear: Linear) -> bool:
    return linear.expert is not None or experts_name(linear.name) is not None


def matching(glob: str, linears: Iterable[Linear]) -> list[Linear]:
    """Return the linear layers that a glob matches.

    The glob may match any run of whole dotted parts, such as `down_proj`, `layers.0` or `*.mlp.*`.
    """
    return [linear for linear in linears if fnmatchcase(f".{linear.name}.", f"*.{glob}.*")]
