"""The format that a request asks of each linear, by `--format`, `--layer` and `--exclude`."""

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
    # The last pin that matches a linear, or any other of its fused group.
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
        else:
            linears = named(pin.which)
            by_name |= {linear.name: pin for linear in linears}
            by_group |= {linear.group: pin for linear in linears}
    grouped = (one for one in inventory.linears.values() if one.group in by_group)
    pins = {one.name: by_group[one.group] for one in grouped}
    # One warning for each pin that took others along.
    taken = {
        pin: name
        # A linear whose own pin lost comes last, and so is the one that is named.
        for name, pin in sorted(pins.items(), key=lambda item: item[0] in by_name)
        if (by_name[name].format if name in by_name else request.format) != pin.format
    }
    warnings = [
        RULE.warning(
            f"--layer {pin}",
            f"It also applies to {without_numbers(name)}, as engines load that with one that it "
            "names.",
            "Fused projections always share a scheme, and so do a layer's routed experts.",
        )
        for pin, name in taken.items()
    ]
    heads = [inventory.head, replace(inventory.head, name=HEAD)] if head else []
    if any(matching(glob, heads) for glob in request.exclude):
        head = None
    # Only a watch list's shared patterns and a recipe's get past `preflight/mistakes.py`.
    unused = "It matches no linear layer of the decoder, so it is unused."
    warnings += [
        RULE.warning(one.typed, unused, advice_for(one, named, inventory))
        for one in unmatched_patterns(request, named, inventory)
    ]
    return Assignment(pins, head, warnings)


def linears_named(inventory: Inventory, which: str) -> list[Linear]:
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
    attention = {one.name for one in linears if without_numbers(one.module) in mixers}
    if which == "shared_experts":
        sparse = {linear.layer for linear in linears if is_routed(linear)}
        linears = [one for one in linears if one.layer in sparse and not is_routed(one)]
    return [one for one in linears if (one.name in attention) == (which == "attention")]


def is_routed(linear: Linear) -> bool:
    return linear.expert is not None or experts_name(linear.name) is not None


def matching(glob: str, linears: Iterable[Linear]) -> list[Linear]:
    """A glob may name any run of whole parts: `down_proj`, `layers.0` or `*.mlp.*`."""
    return [linear for linear in linears if fnmatchcase(f".{linear.name}.", f"*.{glob}.*")]
