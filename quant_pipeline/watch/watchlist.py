"""Reads the watch list, and reports all its mistakes at once."""

import difflib
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.fs.faults import explain_storage_faults
from quant_pipeline.fs.files import Location, locate
from quant_pipeline.fs.home import home
from quant_pipeline.hub.names import HUB_URL, parse_model
from quant_pipeline.output_names import output_for, refuse_shared_repository
from quant_pipeline.planning.bits import refuse_impossible_budget
from quant_pipeline.request import FOR_TASKS, Options, parse_formats
from quant_pipeline.watch.document import Value, read_document
from quant_pipeline.watch.entries import Entry, Rules, Watchlist, comparable, is_pattern

LIMITS = ("max_active_runs", "checks_per_tick")
# The gates decide what must have run, and the list's own recipe needs no promoting.
OPTIONS = [name for name in Options.model_fields if name not in ("promote", "trial", "require_ran")]
SETTINGS = ["format", *OPTIONS, *Rules.model_fields]
LISTS = ("format", "engine", "calibration", "concurrency", "layer", "task")
PLURALS = {"formats": "format", "engines": "engine", "layers": "layer", "tasks": "task"}
# Misspelt, these still count as given, or their absence would hide mistakes or make false ones.
NEEDED = ("defaults", "models", "model", "format", "evaluation")
SEE_DOCS = "docs/operations.md describes every setting."

Fields = dict[str, Value]


def load_watchlist() -> Watchlist:
    """The list that QUANT_PIPELINE_WATCHLIST names, or else the home folder's, if it has one."""
    named = os.environ.get("QUANT_PIPELINE_WATCHLIST")
    usual = [path for name in ("watch.yaml", "watch.yml") if (path := home() / name).exists()]
    if not named and not usual:
        return Watchlist()
    try:
        return read_watchlist(locate(named) if named else usual[0])
    except Refusal as mistake:
        # No verdict on the run that met it, which should be retried once the file is mended.
        raise Unavailable(mistake.cause, mistake.fix) from None


def read_watchlist(path: Location) -> Watchlist:
    with explain_storage_faults(path):
        # On S3, `is_file` alone would take an outage for a missing file.
        if not (path.exists() and path.is_file()):
            raise Refusal(f"There is no watch list {path}.", "Check QUANT_PIPELINE_WATCHLIST.")
        with read_document(path) as document:
            return _watchlist(document, path.parent)


def _watchlist(document: Value, folder: Location) -> Watchlist:
    top = _known_fields(document, ["defaults", "models", *LIMITS])
    defaults = _known_fields(top["defaults"], SETTINGS) if "defaults" in top else {}
    items = top["models"].items() if "models" in top else []
    entries = [(entry, item) for item in items if (entry := _entry(item, defaults, folder))]
    _report_overlaps(entries)
    _report_shared_outputs(entries)
    limits = _parsed({name: top[name] for name in LIMITS if name in top}, folder)
    return Watchlist(tuple(entry for entry, _ in entries), **limits)


def _known_fields(mapping: Value, known: Collection[str]) -> Fields:
    fields: Fields = {}
    misspelt: Fields = {}
    for typed, value in mapping.fields().items():
        name = PLURALS.get(typed, typed)
        if name in fields:
            value.report(f"{name} is given twice.", "Remove one.")
        elif name in known:
            fields[name] = value
        else:
            fix = SEE_DOCS
            if name in SETTINGS:
                fix = "Indent it under `defaults:` or a `- model:`."
            elif close := difflib.get_close_matches(name, known, n=1):
                fix, misspelt[close[0]] = f"Did you mean {close[0]}?", value
            value.report(f"there is no setting {typed!r} here.", fix)
    return {name: misspelt[name] for name in NEEDED if name in misspelt} | fields


def _entry(item: Value, defaults: Fields, folder: Location) -> Entry | None:
    """None without a model. Settings that are mistaken are reported, and left out."""
    own = _known_fields(item, ["model", *SETTINGS]) if item.is_mapping else {"model": item}
    model, revision = "", None
    with own.get("model", item).reporting():
        if "model" not in own:
            raise Refusal("this entry names no model.", "Start it with `- model: org/name`.")
        model, revision = _model(own["model"].text(), folder)
    # One kind of budget replaces the other.
    replaced = {"bits", "max_kl"} if own.keys() & {"bits", "max_kl"} else set()
    if is_pattern(model):
        replaced.add("trust_remote_code")
    given = {name: value for name, value in defaults.items() if name not in replaced} | own
    # An empty value takes a default away.
    fields = {name: given[name] for name in SETTINGS if name in given and not given[name].is_empty}

    settings = _parsed(fields, folder)
    formats = tuple(settings.pop("format", ()))
    options = {name: settings.pop(name) for name in OPTIONS if name in settings}
    local = folder if isinstance(folder, Path) else None
    entry = Entry(model, revision, formats, options, Rules.model_construct(**settings), local)
    _report_conflicts(entry, fields, item)
    return entry if model else None


def _model(text: str, folder: Location) -> tuple[str, str | None]:
    if "*" in text and text.startswith(("/", ".", "~", "s3://")):
        raise Refusal("patterns work only on the hub.", "List each folder by name.")
    if not is_pattern(pattern := HUB_URL.sub("", text)):
        return parse_model(_beside(folder, text))
    if not re.fullmatch(r"[\w.-]+/[\w.*-]+", pattern, re.ASCII):
        raise Refusal(f"{text!r} is no pattern.", "Name one organisation, as in Qwen/Qwen3*.")
    return pattern, None


def _parsed(fields: Fields, folder: Location) -> dict[str, Any]:
    """The settings that are right. Each is judged alone, so that one mistake hides no other."""
    settings = {}
    for name, value in fields.items():
        try:
            settings[name] = _setting(name, value, folder)
        except Refusal as refusal:
            # A list may hold several mistakes, on lines of their own.
            parts = value.items() if name in LISTS and not value.is_scalar else []
            alone = [_parsed({name: part}, folder) for part in parts if part.is_scalar]
            if all(alone):
                value.report(refusal.cause, refusal.fix)
    return settings


def _setting(name: str, value: Value, folder: Location) -> Any:
    if name in LIMITS:
        if not re.fullmatch(r"[1-9][0-9]{0,8}", value.text()):
            raise Refusal(f"{value.text()!r} is not a whole number above 0.", SEE_DOCS)
        return int(value.text())
    if name == "format":
        return parse_formats([each.text() for each in value.items()])
    plain = value.pairs() if name == "layer" else value.plain()
    setting = getattr(_validated(Options if name in OPTIONS else Rules, {name: plain}), name)
    if name == "engine":
        return list(dict.fromkeys(str(parse_engine(engine)) for engine in setting))
    if name == "calibration":
        return [_beside(folder, source) for source in setting]
    if name in ("output", "task_path") and "://" not in setting:
        return (
            os.path.normpath(folder / Path(setting).expanduser())
            if isinstance(folder, Path)
            else setting
        )
    return _beside(folder, setting) if name == "evaluation" else setting


def _beside(folder: Location, text: str) -> str:
    """Relative paths start at the watch list, whichever folder a process runs in."""
    if not isinstance(folder, Path):
        return str(folder / text[2:]) if text.startswith("./") else text
    is_path = text.startswith(".") or (text != "self" and os.path.lexists(folder / text))
    return os.path.normpath(folder / text) if is_path else text


def _validated(model: type[Options] | type[Rules], values: dict[str, Any]) -> Options | Rules:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        mistake = error.errors()[0]
        if mistake["type"] == "explained":
            raise Refusal(**mistake["ctx"]) from None
        cause = re.sub(r"^(Value error,|Input|List) ", "", mistake["msg"])
        for name in map(str, mistake["loc"][:1]):
            # A command may hold a token.
            quoted = "" if name == "command" else f" can't be {values[name]!r}: it"
            cause = f"{name}{quoted} {cause}"
        raise Refusal(f"{cause}.", SEE_DOCS) from None


def _report_conflicts(entry: Entry, fields: Fields, item: Value) -> None:
    """What is wrong with an entry's settings taken together."""
    with item.reporting():
        _validated(Options, entry.options)
    if entry.model and "format" not in fields:
        item.report(f"{entry.model} has no formats.", "Add `formats: [fp8]` here or to defaults.")
    for format in () if "layer" in fields else entry.formats:
        with fields.get("bits", item).reporting():
            refuse_impossible_budget(format, entry.options.get("bits"))
    if entry.is_pattern and entry.options.get("trust_remote_code"):
        cause = "a pattern can't trust code that has yet to be written."
        fields["trust_remote_code"].report(cause, "List that model by name.")
    for name in fields.keys() & FOR_TASKS if "task" not in fields else ():
        fields[name].report(f"{name} is set, but no task is.", "Name one with `tasks`.")
    output = entry.options.get("output", "")
    with fields.get("output", item).reporting():
        refuse_shared_repository(output, entry.formats)
    if output and entry.is_pattern and "{model}" not in output:
        fields["output"].report("a pattern's models would share one place.", "Put {model} in it.")
    for gate in ("max_kl_increase", "max_perplexity_increase"):
        if gate in fields and "evaluation" not in fields:
            cause = f"{gate} compares releases on the same text."
            fields[gate].report(cause, "Name that text with `evaluation`.")


def _report_shared_outputs(entries: list[tuple[Entry, Value]]) -> None:
    owners: dict[str, str] = {}
    for entry, item in entries:
        if (output := entry.options.get("output")) and not entry.is_pattern:
            places = (output_for(output, entry.model, format) for format in entry.formats)
            if others := {owners.setdefault(one, entry.model) for one in places} - {entry.model}:
                cause = f"{entry.model} would be released where {min(others)} is."
                item.report(cause, "Give each its own. {model} is only the last part of a name.")


def _report_overlaps(entries: list[tuple[Entry, Value]]) -> None:
    """A model may have several entries, to give its formats different options."""
    first_lines: dict[tuple[str, str], int] = {}
    revisions: dict[str, str | None] = {}
    for entry, item in entries:
        model = comparable(entry.model)
        if revisions.setdefault(model, entry.revision) != entry.revision:
            item.report(f"{entry.model} is listed at two revisions.", "Keep one.")
        for format in entry.formats:
            if line := first_lines.get((model, format)):
                cause = f"{entry.model} in {format} is on line {line} already."
                item.report(cause, "Keep one of them.")
            first_lines.setdefault((model, format), item.line)
