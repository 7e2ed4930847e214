"""Reads the watch list, and reports all its mistakes at once."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.fs.faults import explain_storage_faults
from quant_pipeline.fs.files import Location, file_state, locate
from quant_pipeline.fs.home import home
from quant_pipeline.planning.bits import refuse_impossible_budget
from quant_pipeline.schema.output_names import output_for, refuse_shared_repository
from quant_pipeline.schema.request import BUDGETS, FOR_TASKS
from quant_pipeline.watch.entries import Entry, Rules, Watchlist, comparable, is_pattern
from quant_pipeline.watch.settings import (
    OPTIONS,
    SETTINGS,
    Limits,
    Settings,
    known_fields,
    validate,
)
from quant_pipeline.watch.yaml_file import Fields, Items, Mistake, load_yaml

MAX_MISTAKES_SHOWN = 100


def load_watchlist() -> Watchlist:
    """Read the list that QUANT_PIPELINE_WATCHLIST names, or else the home folder's, if any."""
    named = os.environ.get("QUANT_PIPELINE_WATCHLIST")
    in_home = [path for name in ("watch.yaml", "watch.yml") if (path := home() / name).exists()]
    if not named and not in_home:
        return Watchlist()
    try:
        return read_watchlist(locate(named) if named else in_home[0])
    except Refusal as mistake:
        # This counts as a transient error, so that the run is retried once the file is corrected.
        raise Unavailable(mistake.cause, mistake.fix) from None


def read_watchlist(path: Location) -> Watchlist:
    with explain_storage_faults(path):
        # On S3, `is_file` alone would take an outage for a missing file.
        if not (path.exists() and path.is_file()):
            raise Refusal(f"There is no watch list {path}.", "Check QUANT_PIPELINE_WATCHLIST.")
        mistakes: set[Mistake] = set()
        stamp = file_state(path).stamp
        watchlist = _watchlist(load_yaml(path, mistakes), path.parent, mistakes)
    if mistakes:
        raise _refusal(path, sorted(mistakes))
    return replace(watchlist, stamp=stamp)


def _refusal(path: Location, mistakes: list[Mistake]) -> Refusal:
    if len(mistakes) == 1:
        line, cause, fix = mistakes[0]
        return Refusal(f"{path}, line {line}: {cause}", fix)
    shown = [f"  line {line}: {cause} {fix}" for line, cause, fix in mistakes[:MAX_MISTAKES_SHOWN]]
    rest = " to see the rest" if len(shown) < len(mistakes) else ""
    return Refusal(
        "\n".join([f"{path} has {len(mistakes):,} mistakes:", *shown]),
        f"Correct them, and run `quant-pipeline list --watched`{rest}.",
    )


def _watchlist(document: Any, folder: Location, mistakes: set[Mistake]) -> Watchlist:
    top = known_fields(document, ["defaults", "models", *Limits.model_fields], mistakes)
    defaults = known_fields(top.pop("defaults", None), SETTINGS, mistakes)
    models = top.pop("models", None)
    items = models if isinstance(models, Items) else [] if models is None else [models]
    entries = [_entry(item, defaults, folder, mistakes) for item in items]
    entries = [entry for entry in entries if entry.model]
    mistakes.update(_overlaps(entries), _shared_outputs(entries))
    limits = validate(Limits, top, 1, folder, mistakes)
    return Watchlist(tuple(entries), **dict(limits))


def _entry(item: Any, defaults: dict[str, Any], folder: Location, mistakes: set[Mistake]) -> Entry:
    """Parse one entry. Invalid settings are reported and omitted, so its model may be empty."""
    explicit = {"model": item}
    if isinstance(item, Fields):
        explicit = known_fields(item, ["model", *SETTINGS], mistakes)
    if explicit.get("model") is None:
        fix = "Start it with `- model: org/name`."
        mistakes.add(Mistake(item.line, "this entry names no model.", fix))
    replaced = {*BUDGETS} if explicit.keys() & {*BUDGETS} else set()
    named = validate(Settings, {"model": explicit.pop("model", None)}, item.line, folder, mistakes)
    model, revision = named.model
    if is_pattern(model):
        replaced.add("trust_remote_code")
    given = {name: value for name, value in defaults.items() if name not in replaced} | explicit
    settings = validate(Settings, given, item.line, folder, mistakes)
    valid = settings.model_dump(exclude_unset=True)
    options = {name: valid[name] for name in OPTIONS if name in valid}
    rules = {name: valid[name] for name in Rules.model_fields if name in valid}
    local = folder if isinstance(folder, Path) else None
    gates, inherited = Rules.model_construct(**rules), frozenset(given.keys() - explicit.keys())
    entry = Entry(model, revision, settings.format, options, gates, local, inherited, item.line)
    # An empty value removes a default.
    lines = {name: value.line for name, value in given.items() if value is not None}
    mistakes.update(_conflicts(entry, lines))
    return entry


def _conflicts(entry: Entry, lines: dict[str, int]) -> Iterator[Mistake]:
    """Check an entry's settings together. `lines` has the line of each one that was given."""
    if entry.model and "format" not in lines:
        fix = "Add `formats: [fp8]` here or to defaults."
        yield Mistake(entry.line, f"{entry.model} has no formats.", fix)
    for format in () if lines.keys() & {"layer", "like"} else entry.formats:
        try:
            refuse_impossible_budget(format, entry.options.get("bits"))
        except Refusal as refusal:
            yield Mistake(lines["bits"], refusal.cause, refusal.fix)
    if entry.is_pattern and entry.options.get("trust_remote_code"):
        cause = "a pattern can't trust remote code, because it also matches future models."
        yield Mistake(lines["trust_remote_code"], cause, "List that model by name.")
    for name in lines.keys() & FOR_TASKS if "task" not in lines else ():
        yield Mistake(lines[name], f"{name} is set, but no task is.", "Name one with `tasks`.")
    output = entry.options.get("output", "")
    try:
        refuse_shared_repository(output, entry.formats)
    except Refusal as refusal:
        yield Mistake(lines["output"], refusal.cause, refusal.fix)
    if output and entry.is_pattern and "{model}" not in output:
        cause = "all of a pattern's models would be written to the same output."
        yield Mistake(lines["output"], cause, "Put {model} in it.")
    for gate in ("max_kl_increase", "max_perplexity_increase"):
        if gate in lines and "evaluation" not in lines:
            cause = f"{gate} compares releases on the same evaluation data."
            yield Mistake(lines[gate], cause, "Name that data with `evaluation`.")


def _shared_outputs(entries: list[Entry]) -> Iterator[Mistake]:
    owners: dict[str, str] = {}
    for entry in entries:
        if (output := entry.options.get("output")) and not entry.is_pattern:
            places = (output_for(output, entry.model, format) for format in entry.formats)
            if others := {owners.setdefault(place, entry.model) for place in places} - {
                entry.model
            }:
                cause = f"{entry.model} would be released where {min(others)} is."
                fix = "Give each model its own output. {model} is only the last part of a name."
                yield Mistake(entry.line, cause, fix)


def _overlaps(entries: list[Entry]) -> Iterator[Mistake]:
    """Report a model that is listed at two revisions, or twice in one format.

    A model may otherwise have several entries, to give its formats different options.
    """
    first_lines: dict[tuple[str, str], int] = {}
    revisions: dict[str, str | None] = {}
    for entry in entries:
        model, line = comparable(entry.model), entry.line
        if revisions.setdefault(model, entry.revision) != entry.revision:
            yield Mistake(line, f"{entry.model} is listed at two revisions.", "Keep one.")
        for format in entry.formats:
            if first := first_lines.get((model, format)):
                cause = f"{entry.model} in {format} is on line {first} already."
                yield Mistake(line, cause, "Keep one of them.")
            first_lines.setdefault((model, format), line)
