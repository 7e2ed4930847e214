"""A watched model's recipe, as against a trial of another."""

from collections.abc import Mapping
from typing import Any

from quant_pipeline.schema.request import Options, Request
from quant_pipeline.watch.watchlist import load_watchlist

# A run that differs only in these still follows the recipe.
INCIDENTAL = {"device", "promote", "trial", "require_ran", "compare_original", "ignore_estimates"}
INCIDENTAL |= {"output", "public"}
RECIPE = [name for name in Options.model_fields if name not in INCIDENTAL]


def with_watched_options(model: str, format: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a run was given, over those of the watch list."""
    entry = load_watchlist().entry_for(model, format)
    if entry is None:
        return dict(given)
    watched = dict(entry.options)
    if given.keys() & {"bits", "max_kl"}:
        watched |= {"bits": None, "max_kl": None}
    follows = format in entry.formats and not (given.keys() & set(RECIPE) or given.get("trial"))
    if "output" in given:  # One place's being public says nothing of another's.
        watched.pop("public", None)
    if given.get("promote") or follows:
        # The gates would stop it at the end. This refuses a missing engine before any work.
        watched["require_ran"] = not entry.rules.accept_contract
    return watched | dict(given)


def own_options(model: str, format: str, given: Mapping[str, Any]) -> set[str]:
    """The options that were chosen for this very model: given to the run, or in its own entry."""
    entry = load_watchlist().entry_for(model, format)
    if entry is None or entry.is_pattern:
        return {*given}
    return {*given, *(entry.options.keys() - entry.inherited)}


def may_publish(request: Request, watched: Request) -> bool:
    """Whether `request` may move the pointer. `watched` is what a run with no options freezes."""
    entry = load_watchlist().entry_for(request.model, request.format)
    if request.promote or entry is None:
        return True
    # An engine that was chosen for the request is the one that a watched run would get.
    compared = (name for name in RECIPE if not (name == "engine" and request.engine_reason))
    same_recipe = all(getattr(request, name) == getattr(watched, name) for name in compared)
    # Nothing would keep the pointer of an unlisted format up to date.
    return same_recipe and request.format in entry.formats


def watched_formats(model: str) -> list[str]:
    entries = load_watchlist().entries_for(model)
    return list(dict.fromkeys(format for entry in entries for format in entry.formats))
