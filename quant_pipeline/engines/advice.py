"""Advice that is tried before it is given, on the whole request."""

import shlex
from collections.abc import Callable, Iterable
from functools import partial
from itertools import combinations, islice, product
from typing import Any, TypeVar

from quant_pipeline.engines.engine import CONTRACTS, ignores_rotation, parse_engine
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS, SOURCE
from quant_pipeline.formats.pins import Pin
from quant_pipeline.schema.request import Request, flag

T = TypeVar("T")
Change = dict[str, Any]
_DROPPABLE = ("rotate", "kv_cache", "bits", "max_kl", "exclude", "tp")
_MOST_CHOICES = 4
_MOST_MIXES = 48


class Conflict(Refusal):
    """Options that don't go together. Which to change depends on all of the others."""


def advised(request: Request, attempt: Callable[[Request], T], gpus: Iterable[str] = ()) -> T:
    """What `attempt` gives, or its conflict with the smallest changes that let it succeed.

    `gpus` are worth trying as the target, beside the usual ones.
    """
    try:
        return attempt(request)
    except Conflict as conflict:
        found = _smallest(_alternatives(request, gpus), partial(works, request, attempt))
        choices = "; or ".join(_describe(request, changes) for changes in found)
        fix = f"Use {choices}." if choices else "Choose another model."
        raise Conflict(conflict.cause, f"{fix} {conflict.fix}".strip()) from None


def works(request: Request, attempt: Callable[[Request], Any], change: Change) -> bool:
    try:
        attempt(request.model_copy(update=change))
    except Refusal:
        return False
    return True


def _alternatives(request: Request, gpus: Iterable[str]) -> dict[str, list[Any]]:
    chosen = request.engine
    fewer = [[*some] for n in range(len(chosen) - 1, 0, -1) for some in combinations(chosen, n)]
    names = {parse_engine(engine).name for engine in chosen}
    others = (name for name in CONTRACTS if name not in names)
    defaults = {option: Request.model_fields[option].default for option in _DROPPABLE}
    return {
        "layer": _nearest_mixes(request.pins),
        "format": [name for name in FORMATS if name != request.format],
        **{key: [value] for key, value in defaults.items() if getattr(request, key) != value},
        "engine": fewer + [[name] for name in others if not ignores_rotation(name, request)],
        "gpu": [*dict.fromkeys(gpus), *(("h100", "b200") if request.gpu else ())],
    }


def _nearest_mixes(pins: list[Pin]) -> list[list[str]]:
    """The pins with some formats replaced: as few as may be, by the most similar. Then no pins."""
    own = list(dict.fromkeys(pin.format for pin in pins))
    swaps = [
        dict(zip(olds, news, strict=True))
        for count in (1, 2)
        for olds in combinations(own, count)
        for news in sorted(
            product([*FORMATS, SOURCE], repeat=count),
            key=lambda news: sum(map(_distance, olds, news)),
        )
        if all(old != new for old, new in zip(olds, news, strict=True))
    ]
    mixes = [
        [str(Pin(pin.which, swap.get(pin.format, pin.format))) for pin in pins]
        for swap in swaps[:_MOST_MIXES]
    ]
    return [*mixes, []] if pins else []


def _distance(one: str, other: str) -> float:
    """In bits a weight. Other weights, other inputs and a calibrated scale each add a little."""
    if SOURCE in (one, other):
        return sum(16 - FORMATS[name].weights.bits for name in {one, other} - {SOURCE})
    a, b = FORMATS[one], FORMATS[other]
    unlike = (a.weights != b.weights, a.inputs != b.inputs, a.has_input_scale != b.has_input_scale)
    return abs(a.weights.bits - b.weights.bits) + sum(unlike) / 8


def _smallest(
    alternatives: dict[str, list[Any]], works: Callable[[Change], bool]
) -> list[list[Change]]:
    """For each set of options that is enough, and has no part that is, the values that work."""
    found: list[list[Change]] = []
    for size in range(1, len(alternatives) + 1):
        for options in combinations(alternatives, size):
            if len(found) < _MOST_CHOICES and not any(f[0].keys() <= {*options} for f in found):
                values = product(*(alternatives[option] for option in options))
                changes = (dict(zip(options, each, strict=True)) for each in values)
                shown = _MOST_CHOICES if size == 1 and "layer" not in options else 1
                if working := [*islice(filter(works, changes), shown)]:
                    found.append(working)
        # Pairs are tried in any case: two changes may cost less than giving up an engine.
        if found and size > 1:
            break
    return found


def _describe(request: Request, changes: list[Change]) -> str:
    parts = []
    for option in changes[0]:
        values = [change[option] for change in changes]
        if option in _DROPPABLE or not values[0]:
            parts.append(f"no {flag(option)}")
        elif option == "layer":
            changed = [new for old, new in zip(request.layer, values[0], strict=True) if new != old]
            parts.append(" ".join(f"--layer {shlex.quote(pin)}" for pin in changed))
        elif option == "format" and len(values) > 1:
            parts.append(f"a --format out of {', '.join(values)}")
        else:
            typed = map(",".join, values) if option == "engine" else values
            parts.append(f"{flag(option)} {' or '.join(typed)}")
    return " with ".join(parts)
