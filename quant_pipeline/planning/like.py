"""`--like`, which turns a published checkpoint's quantization config into ordinary options."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from quant_pipeline.checkpoint.config import Config, text_config
from quant_pipeline.checkpoint.encoded import prequantized_method
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS, SOURCE
from quant_pipeline.formats.pins import HEAD, NONE, ROLES, Pin
from quant_pipeline.formats.scheme import Scheme
from quant_pipeline.models.inventory import Inventory, take_inventory
from quant_pipeline.planning.assignment import linears_named
from quant_pipeline.planning.declared import declared_schemes, read_declaration, runs_of_parts

# The formats of layers at the two ends of a model are written as first:N and last:N, up to this N.
MAX_END = 8
_ONE_LAYER = re.compile(r"(.*\.\d*)(\d)(\..*|)")
_NUMBERED = re.compile(r"\.[\d\[]")


@dataclass(frozen=True)
class Likeness:
    """The options that give a model the formats of a published checkpoint."""

    # The format of most of its weights. The pins name only the layers that have another.
    format: str
    pins: list[Pin]
    kv_cache: bool
    # Where the checkpoint uses something that no option gives: what it is, and what replaces it.
    notes: list[str]


def read_likeness(published: Path, config: Config, target: Inventory) -> Likeness:
    """Express the recipe of the checkpoint in `published` as options for the `target` model."""
    if not prequantized_method(published):
        raise Refusal("It is not quantized.", "Give --like a quantized checkpoint.")
    declaration = read_declaration(published, target)
    # A config lists layers by number, so for another model it is read against its own layers.
    is_alike = _shape(read_config(published)) == _shape(config)
    whole = target if is_alike else _own_inventory(published)
    inventory = _first_experts(whole)
    schemes = declared_schemes(published, inventory)
    nearest = {scheme: _nearest_format(scheme) for scheme in {*schemes.values()}}
    notes = sorted(
        f"There is no format for its {'' if scheme.inputs else 'weight-only '}{scheme.name} "
        f"layers, so they get the nearest, {format}."
        for scheme, format in nearest.items()
        if not _is_exactly(scheme, format)
    )
    head = schemes.get(inventory.head.name)
    formats = {
        name: nearest[schemes[name]] if name in schemes else SOURCE
        for name, linear in inventory.linears.items()
        if not linear.kept
    }
    notes += _unify_groups(formats, inventory)
    main = _main_format(formats, whole)
    pins = _pins(formats, main, inventory)
    if whole.linears.keys() != target.linears.keys():
        pins = _transferred(pins, _first_experts(target))
    if declaration.kv_cache and "fp8" not in declaration.kv_cache:
        notes.append(f"Its KV cache is {declaration.kv_cache}, and gets one FP8 scale a layer.")
    if declaration.rotations:
        notes.append("Its rotations are not copied. --rotate adds one.")
    pins += [Pin(HEAD, nearest[head])] if head else []
    return Likeness(main, pins, bool(declaration.kv_cache), notes)


def _own_inventory(published: Path) -> Inventory:
    """List a checkpoint's own layers. Its code is never downloaded or run, even if trusted."""
    try:
        return take_inventory(published)
    except Refusal as refusal:
        raise Refusal(
            f"It is a model of another shape, whose layers can't be listed. {refusal.cause}",
            "Give --like a release of this model, or type the --layer options.",
        ) from None


def _shape(config: Config) -> tuple[object, ...]:
    """Return what decides the names of a model's layers."""
    text = text_config(config)
    keys = ("num_hidden_layers", "hybrid_override_pattern", "layers_block_type")
    return config.get("model_type"), *map(text.get, keys)


def _first_experts(inventory: Inventory) -> Inventory:
    linears = {name: linear for name, linear in inventory.linears.items() if not linear.expert}
    return replace(inventory, linears=linears)


def _nearest_format(scheme: Scheme) -> str:
    """Return the format with the scheme's weights, and with the most similar activations."""
    by_name = (
        name
        for name, format in FORMATS.items()
        if scheme.name.lower() in (format.preset.lower(), format.modelopt)
    )
    if not scheme.is_known and (name := next(by_name, None)):
        return name
    weights = scheme.weights

    def similarity(name: str) -> tuple[bool, ...]:
        format = FORMATS[name]
        return (
            _is_exactly(scheme, name),
            format.weights.block[1] == weights.block[1],
            format.inputs == scheme.inputs,
            bool(format.inputs) == bool(scheme.inputs),
            format.weights.block == weights.block,
        )

    same_grid = [name for name in FORMATS if FORMATS[name].weights.element == weights.element]
    if not same_grid:
        raise Refusal(
            f"It holds layers in {scheme.name}, which is none of the formats that are made.",
            f"Leave out --like, and choose from {', '.join(FORMATS)}.",
        )
    return max(same_grid, key=similarity)


def _is_exactly(scheme: Scheme, name: str) -> bool:
    """Compare a scheme with a format, apart from the size of int4's groups."""

    def essence(of: Scheme) -> tuple[object, ...]:
        return of.weights.kind, of.weights.symmetric, of.inputs and replace(of.inputs, name="")

    format = FORMATS[name]
    is_like = essence(scheme) in map(essence, filter(None, (format, format.in_modelopt)))
    return is_like or not scheme.is_known


def _unify_groups(formats: dict[str, str], inventory: Inventory) -> list[str]:
    """Give each fused group its members' most precise format, and describe each kind of change."""
    members = defaultdict(list)
    for name in formats:
        members[inventory.linears[name].group].append(name)
    notes = {}
    for names in members.values():
        used = {formats[name] for name in names}
        widest = SOURCE if SOURCE in used else max(used, key=lambda f: (FORMATS[f].weights.bits, f))
        for name in (name for name in names if formats[name] != widest):
            role = inventory.linears[name].role
            notes[role] = (
                f"It has {role} in {formats[name]}. Engines fuse that with a more precise layer, "
                f"so it gets {NONE if widest == SOURCE else widest}."
            )
            formats[name] = widest
    return [*notes.values()]


def _main_format(formats: Mapping[str, str], inventory: Inventory) -> str:
    by_group = {inventory.linears[name].group: format for name, format in formats.items()}
    weights: Counter[str] = Counter()
    for linear in inventory.linears.values():
        if (format := by_group.get(linear.group, SOURCE)) != SOURCE:
            weights[format] += linear.rows * linear.columns
    if not weights:
        raise Refusal(
            "Its config quantizes none of this model's linear layers.",
            f"Give --like a release of this model. Its layers have names like {min(formats)}.",
        )
    return weights.most_common(1)[0][0]


def _pins(formats: Mapping[str, str], main: str, inventory: Inventory) -> list[Pin]:
    """Return few pins that name just the layers whose format is not `main`: a greedy set cover.

    No two pins give a layer different formats, so their order doesn't matter.
    """
    unpinned = {name for name in formats if formats[name] != main}
    selectors = {
        Pin(which, formats[min(names)]): names
        for which, names in (_selectors(inventory) if unpinned else ())
        if names and names <= unpinned and len({formats[name] for name in names}) == 1
    }

    def merit(pin: Pin) -> tuple[bool, int]:
        return not _NUMBERED.search(pin.which), len(selectors[pin] & unpinned)

    pins = []
    while unpinned:
        # Among equals, `max` takes the first: a role, or else the shortest name.
        pins.append(best := max(selectors, key=merit))
        unpinned -= selectors[best]
        selectors = {pin: names for pin, names in selectors.items() if names & unpinned}
    return _merged(pins)


def _selectors(inventory: Inventory) -> Iterator[tuple[str, set[str]]]:
    """Yield what `--layer` can name, from roles to single layers, with the layers that it names."""
    runs = defaultdict(set)
    for name in (name for name, linear in inventory.linears.items() if not linear.kept):
        for run in runs_of_parts(name):
            # One expert stands for all of its layer's, and a bare number could be an expert's.
            if run not in ROLES and not re.search(r"^\d|\bexperts\.\d", run):
                runs[run].add(name)
    ends = [f"{end}:{count}" for count in range(1, MAX_END + 1) for end in ("first", "last")]

    def named(selectors: list[str]) -> Iterator[tuple[str, set[str]]]:
        return ((which, {x.name for x in linears_named(inventory, which)}) for which in selectors)

    yield from named([role for role in ROLES if role != HEAD] + ends)
    yield from sorted(runs.items(), key=lambda item: (item[0].count("."), len(item[0]), item[0]))


def _merged(pins: list[Pin]) -> list[Pin]:
    """Join the pins that differ in the last digit of a layer's number, as in `layers.1[25]`."""
    digits = defaultdict(list)
    for pin in pins:
        match = _ONE_LAYER.fullmatch(pin.which)
        before, digit, after = match.groups() if match else (pin.which, "", "")
        digits[before, after, pin.format].append(digit)
    return [
        Pin(before + (own[0] if len(own) == 1 else f"[{''.join(sorted(own))}]") + after, format)
        for (before, after, format), own in digits.items()
    ]


def _transferred(pins: list[Pin], model: Inventory) -> list[Pin]:
    """Return the pins for a model of another shape, or refuse if they mean nothing there."""
    for pin in pins:
        if _NUMBERED.search(pin.which) or not (
            pin.which in ROLES or linears_named(model, pin.which)
        ):
            raise Refusal(
                f"It is a model of another shape, and its --layer {shlex.quote(str(pin))} doesn't "
                "carry over to this one.",
                "Give --like a release of this model, or type the --layer options.",
            )
    return [pin for pin in pins if linears_named(model, pin.which)]
