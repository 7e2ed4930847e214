"""The format that a request asks of each linear, by `--format`, `--layer` and `--exclude`."""

import difflib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from quant_pipeline import rules
from quant_pipeline.checkpoint.names import experts_name
from quant_pipeline.findings import Finding
from quant_pipeline.formats import SOURCE
from quant_pipeline.formats.pins import ENDS, HEAD, ROLES, Pin
from quant_pipeline.models.inventory import Inventory, Linear
from quant_pipeline.models.token_mixers import without_numbers
from quant_pipeline.request import Request

RULE = rules.LAYERS_QUANTIZED
# The linears that a pin's WHICH names.
Named = Callable[[str], list[Linear]]


@dataclass(frozen=True)
class Assignment:
    # The last pin that matches a linear, or any other of its fused group.
    pins: dict[str, Pin]
    head: str | None
    warnings: list[Finding]


def assign(request: Request, named: Named, inventory: Inventory) -> Assignment:
    by_group: dict[str, Pin] = {}
    by_name: dict[str, Pin] = {}
    head, warnings = None, []
    for pin in request.pins:
        if pin.which in (HEAD, inventory.head.name):
            head = None if pin.format == SOURCE else pin.format
        elif not (linears := named(pin.which)):
            warnings.append(_unmatched(f"--layer {pin}", pin.which, inventory))
        else:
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
    warnings += [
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
    # Not refusals: a watch list gives one set of options to models of many kinds.
    warnings += [
        _unmatched(f"--exclude {glob}", glob, inventory)
        for glob in request.exclude
        if not matching(glob, [*inventory.linears.values(), *heads])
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


def _unmatched(option: str, which: str, inventory: Inventory) -> Finding:
    fix = f"Names look like {next(iter(inventory.linears))}."
    if option.startswith("--layer"):
        close = difflib.get_close_matches(which.strip("*.").lower(), ROLES, n=1)
        meant = f"Did you mean {close[0]}?" if close else f"The roles are {', '.join(ROLES)}."
        fix = "This model has none." if which in ROLES else f"{meant} {fix}"
    return RULE.warning(option, "It matches no linear layer of the decoder, so it is unused.", fix)
