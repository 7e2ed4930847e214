"""Advice that is tried before it is given, on the whole request."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import combinations, islice, product
from typing import Any, TypeVar

from quant_pipeline.engines.engine import CONTRACTS, parse_engine
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS
from quant_pipeline.request import Request, flag

T = TypeVar("T")
Change = dict[str, Any]
_DROPPABLE = ("rotate", "kv_cache", "bits", "max_kl", "exclude", "tp")
_MOST_CHOICES = 4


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
        choices = "; or ".join(map(_describe, found))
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
    defaults = {option: Request.model_fields[option].default for option in _DROPPABLE}
    return {
        "format": [name for name in FORMATS if name != request.format],
        **{key: [value] for key, value in defaults.items() if getattr(request, key) != value},
        "engine": fewer + [[name] for name in CONTRACTS if name not in names],
        "gpu": [*dict.fromkeys(gpus), *(("h100", "b200") if request.gpu else ())],
    }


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
                if working := [*islice(filter(works, changes), _MOST_CHOICES if size == 1 else 1)]:
                    found.append(working)
        # Pairs are tried in any case: two changes may cost less than giving up an engine.
        if found and size > 1:
            break
    return found


def _describe(changes: list[Change]) -> str:
    parts = []
    for option in changes[0]:
        values = [change[option] for change in changes]
        if option in _DROPPABLE:
            parts.append(f"no {flag(option)}")
        elif option == "format" and len(values) > 1:
            parts.append(f"a --format out of {', '.join(values)}")
        else:
            typed = map(",".join, values) if option == "engine" else values
            parts.append(f"{flag(option)} {' or '.join(typed)}")
    return " with ".join(parts)
