"""Combine a run's options with its watch-list entry, and tell the watched recipe from a trial.

Each `entry` is the one that `Watchlist.entry_for` gives, which is None for an unwatched model.
"""

from collections.abc import Mapping
from typing import Any

from quant_pipeline.devices.gpus import device_kind
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.engines.gpus import parse_gpu
from quant_pipeline.errors import Refusal
from quant_pipeline.hub.fetch import ModelRef
from quant_pipeline.hub.names import parse_model
from quant_pipeline.planning.bits import refuse_impossible_budget
from quant_pipeline.schema.request import (
    BUDGETS,
    FOR_TASKS,
    Options,
    Request,
    flag_for,
    parse_options,
)
from quant_pipeline.watch.entries import Entry, Watchlist

# A run that differs from the watch list only in these options still follows its recipe.
INCIDENTAL = {"device", "promote", "trial", "require_ran", "compare_original", "ignore_estimates"}
INCIDENTAL |= {"output", "public"}
RECIPE = [name for name in Options.model_fields if name not in INCIDENTAL]
SET_BY_LIKE = ("layer", "exclude", "kv_cache")
# The default number of calibration sequences and their length, by the kind of device.
DEFAULT_SIZE = {"cuda": (256, 2048), "cpu": (16, 512)}


def freeze_request(
    model: ModelRef, format: str, given: Mapping[str, Any], entry: Entry | None
) -> Request:
    """Build a request from the given options, then the entry's, and then the defaults.

    This refuses only what would be wrong for any model, so it needs none of the model's files.
    """
    options = parse_options(with_watched_options(format, given, entry))
    samples, length = DEFAULT_SIZE[device_kind(options.device)]
    filled_in = {
        "samples": options.samples or samples,
        "length": options.length or length,
        "engine": engine_names(options.engine),
    }
    partition = {"model": model.name, "revision": model.revision, "format": format}
    request = Request.model_validate(options.model_dump() | filled_in | partition)
    if not (request.layer or request.like):
        refuse_impossible_budget(format, request.bits)
    if not request.task:
        for name in FOR_TASKS:
            if (value := getattr(request, name)) is not None:
                cause = f"{flag_for(name, value)} is set, but no task is."
                raise Refusal(cause, "Name one with --task.")
    if request.gpu:
        parse_gpu(request.gpu)
    return request


def engine_names(engines: list[str]) -> list[str]:
    """Return the engines in their canonical spelling, without repeats."""
    return list(dict.fromkeys(str(parse_engine(engine)) for engine in engines))


def with_watched_options(
    format: str, given: Mapping[str, Any], entry: Entry | None
) -> dict[str, Any]:
    """Return the entry's options, overridden by those that the run was given."""
    if entry is None:
        return dict(given)
    watched = dict(entry.options)
    if given.keys() & {*BUDGETS}:
        watched |= dict.fromkeys(BUDGETS)
    if given.get("like"):  # It replaces the entry's choice of layers, and not only its `like`.
        watched = {name: value for name, value in watched.items() if name not in SET_BY_LIKE}
    follows = format in entry.formats and not (given.keys() & set(RECIPE) or given.get("trial"))
    if "output" in given:  # The entry's `public` applies only to the entry's own output.
        watched.pop("public", None)
    if given.get("promote") or follows:
        # The gates would reject an engine that didn't run. This refuses it before any work.
        watched["require_ran"] = not entry.rules.accept_contract
    return watched | dict(given)


def explicit_options(given: Mapping[str, Any], entry: Entry | None) -> set[str]:
    """Name the options that were chosen for this very model, by the run or by its own entry."""
    if entry is None or entry.is_pattern:
        return {*given}
    return {*given, *(entry.options.keys() - entry.inherited)}


def with_watched_revision(model: str, format: str, watchlist: Watchlist) -> str:
    """Append the revision that the watch list follows to `model`, unless it names one already."""
    name, revision = parse_model(model)
    entry = None if revision else watchlist.entry_for(name, format)
    return f"{name}@{entry.revision}" if entry and entry.revision else model


def moves_pointer(request: Request, entry: Entry | None) -> bool:
    """Return whether a run of `request` that passes its gates becomes the published release."""
    if request.trial:
        return False
    if request.promote or entry is None:
        return True
    # Nothing would keep the pointer of an unlisted format up to date.
    if request.format not in entry.formats:
        return False
    try:
        model = ModelRef(request.model, request.revision)
        watched = freeze_request(model, request.format, {}, entry)
    except Refusal:
        # The watched recipe can't make this format, so this run isn't following it.
        return False
    # What was chosen automatically is what a watched run would also get.
    compared = (name for name in RECIPE if name not in request.chosen)
    return all(getattr(request.as_given, name) == getattr(watched, name) for name in compared)
