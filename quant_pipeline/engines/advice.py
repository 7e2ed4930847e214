"""Suggest how to fix a request whose options conflict.

Each suggestion is first tried on the whole request, so following it never leads to another
conflict.
"""

import shlex
from collections.abc import Callable, Iterable
from functools import partial
from itertools import combinations, islice, product
from typing import Any, TypeVar

from quant_pipeline.engines.engine import CONTRACTS, ignores_rotation, parse_engine
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS, SOURCE
from quant_pipeline.formats.pins import Pin
from quant_pipeline.schema.request import BUDGETS, Request, flag

T = TypeVar("T")
Change = dict[str, Any]
_DROPPABLE = ("rotate", "kv_cache", *BUDGETS, "exclude", "tp")
_MAX_CHOICES = 4
_MAX_MIXES = 48


class Conflict(Refusal):
    """A refusal of options that are incompatible. `advised` works out which ones to change."""


def advised(request: Request, attempt: Callable[[Request], T], gpus: Iterable[str] = ()) -> T:
    """Return `attempt(request)`, or re-raise its Conflict with the smallest fixes that work.

    `gpus` lists further values to try for --gpu, besides H100 and B200.
    """
    try:
        return attempt(request)
    except Conflict as conflict:
        found = _minimal_changes(_alternatives(request, gpus), partial(works, request, attempt))
        choices = "; or ".join(_describe(request, changes) for changes in found)
        fix = f"Use {choices}." if choices else "Choose another model."
        raise Conflict(conflict.cause, f"{fix} {conflict.fix}".strip()) from None


def works(request: Request, attempt: Callable[[Request], Any], change: Change) -> bool:
    """Return whether `attempt` accepts the request once `change` is applied to it."""
    try:
        attempt(request.model_copy(update=change))
    except Refusal:
        return False
    return True


def _alternatives(request: Request, gpus: Iterable[str]) -> dict[str, list[Any]]:
    """Return the other values that are worth trying for each option, best first."""
    chosen = request.engine
    fewer = [[*subset] for n in range(len(chosen) - 1, 0, -1) for subset in combinations(chosen, n)]
    names = {parse_engine(engine).name for engine in chosen}
    others = (name for name in CONTRACTS if name not in names)
    defaults = {option: Request.model_fields[option].default for option in _DROPPABLE}
    return {
        **({"ep": [True]} if request.tp > 1 and not request.ep else {}),
        "layer": _similar_pins(request.pins),
        "format": [name for name in FORMATS if name != request.format],
        **{key: [value] for key, value in defaults.items() if getattr(request, key) != value},
        "engine": fewer + [[name] for name in others if not ignores_rotation(name, request)],
        "gpu": [*dict.fromkeys([*gpus, "h100", "b200"])],
    }


def _similar_pins(pins: list[Pin]) -> list[list[str]]:
    """Return variants of the --layer options in which one or two formats are replaced.

    Fewer replacements and more similar formats come first. The last variant drops --layer
    altogether.
    """
    pinned_formats = list(dict.fromkeys(pin.format for pin in pins))
    swaps = [
        dict(zip(olds, news, strict=True))
        for count in (1, 2)
        for olds in combinations(pinned_formats, count)
        for news in sorted(
            product([*FORMATS, SOURCE], repeat=count),
            key=lambda news: sum(map(_distance, olds, news)),
        )
        if all(old != new for old, new in zip(olds, news, strict=True))
    ]
    mixes = [
        [str(Pin(pin.which, swap.get(pin.format, pin.format))) for pin in pins]
        for swap in swaps[:_MAX_MIXES]
    ]
    return [*mixes, []] if pins else []


def _distance(first: str, second: str) -> float:
    """Measure how much two formats differ, in bits per weight.

    A difference in the weight quantizer, in the activation quantizer or in the need for an input
    scale adds 1/8 of a bit each.
    """
    if SOURCE in (first, second):
        return sum(16 - FORMATS[name].weights.bits for name in {first, second} - {SOURCE})
    a, b = FORMATS[first], FORMATS[second]
    differences = (
        a.weights != b.weights,
        a.inputs != b.inputs,
        a.has_input_scale != b.has_input_scale,
    )
    return abs(a.weights.bits - b.weights.bits) + sum(differences) / 8


def _minimal_changes(
    alternatives: dict[str, list[Any]], works: Callable[[Change], bool]
) -> list[list[Change]]:
    """Find the minimal sets of options whose change resolves the conflict.

    Each item of the result belongs to one such set, and lists the changes to it that work.
    """
    found: list[list[Change]] = []
    for size in range(1, len(alternatives) + 1):
        for options in combinations(alternatives, size):
            if len(found) < _MAX_CHOICES and not any(f[0].keys() <= {*options} for f in found):
                values = product(*(alternatives[option] for option in options))
                changes = (dict(zip(options, choice, strict=True)) for choice in values)
                shown = _MAX_CHOICES if size == 1 and "layer" not in options else 1
                if working := [*islice(filter(works, changes), shown)]:
                    found.append(working)
        # Try pairs even if a single change works, because two small changes may cost the user less
        # than giving up an engine.
        if found and size > 1:
            break
    return found


def _describe(request: Request, changes: list[Change]) -> str:
    """Spell out alternative changes to one set of options as command-line flags."""
    parts = []
    for option in changes[0]:
        values = [change[option] for change in changes]
        if request.like and option == "kv_cache":
            parts.append("--kv-cache none")
        elif request.like and option == "layer" and not values[0]:
            parts.append("no --like")
        elif option in _DROPPABLE or not values[0]:
            parts.append(f"no {flag(option)}")
        elif values[0] is True:
            parts.append(flag(option))
        elif option == "layer":
            changed = [new for old, new in zip(request.layer, values[0], strict=True) if new != old]
            parts.append(" ".join(f"--layer {shlex.quote(pin)}" for pin in changed))
        elif option == "format" and len(values) > 1:
            parts.append(f"a --format out of {', '.join(values)}")
        else:
            typed = map(",".join, values) if option == "engine" else values
            parts.append(f"{flag(option)} {' or '.join(typed)}")
    return " with ".join(parts)
