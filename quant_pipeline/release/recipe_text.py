"""Describes a release's recipe in command-line flags, and how a run differs from a release."""

import shlex
from collections.abc import Mapping
from typing import Any

from quant_pipeline.formats.folding import settled_fold
from quant_pipeline.schema.facts import Replaced
from quant_pipeline.schema.request import Options, Request, flag, flag_for
from quant_pipeline.store.releases import Release
from quant_pipeline.watch.recipes import RECIPE


def recipe_flags(request: Request) -> str:
    """Return the flags of the method, and of every other option that is not at its default."""
    defaults = Options(fold=settled_fold(None, request.format))
    chosen = [name for name in RECIPE if getattr(request, name) != getattr(defaults, name)]
    names = dict.fromkeys(["method", *chosen])
    return " ".join(_flags(name, getattr(request, name)) for name in names)


def changes_from(release: Release, request: Request) -> list[str]:
    """Name each way in which `request` differs from the request that made `release`."""
    before, changes = Request.from_stored(release.request), []
    if before.revision != request.revision:
        changes.append(f"revision {request.revision[:12]} (was {before.revision[:12]})")
    for name in RECIPE:
        old, new = getattr(before, name), getattr(request, name)
        if old != new:
            now, then = _flags(name, new), _flags(name, old)
            changes.append(f"{now or f'no {flag(name)}'} (was {then or 'not set'})")
    return changes


def replaced_by(request: Request, release: Release) -> Replaced:
    bits, kl = release.facts["bits"], release.facts["kl"]
    return Replaced(number=release.number, bits=bits, kl=kl, changes=changes_from(release, request))


def replacement_text(replaced: Mapping[str, Any]) -> str:
    changes = ", ".join(replaced["changes"]) or "the same recipe, but other data, code or engines"
    figures = f"{replaced['bits']:.2f} bits, KL {replaced['kl']:.4f}"
    return f"release {replaced['number']} ({figures}), with {changes}"


def _flags(name: str, value: Any) -> str:
    if isinstance(value, bool):
        can_be_negated = Options.model_fields[name].annotation is not bool
        return flag_for(name, value) if value or can_be_negated else ""
    items = value if isinstance(value, list) else [] if value is None else [value]
    return " ".join(f"{flag(name)} {shlex.quote(str(item))}" for item in items)
