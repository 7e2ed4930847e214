"""Reads the watch list, and reports a mistake with its line."""

import difflib
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.fs.faults import explain_storage_faults
from quant_pipeline.fs.files import Location, locate
from quant_pipeline.fs.home import home
from quant_pipeline.hub.names import HUB_URL, parse_model
from quant_pipeline.planning.bits import refuse_impossible_budget
from quant_pipeline.request import Options, parse_formats
from quant_pipeline.watch.document import Value, read_document
from quant_pipeline.watch.entries import Entry, Rules, Watchlist, comparable, is_pattern

LIMITS = ("max_active_runs", "checks_per_tick")
# The gates decide what must have run, and the list's own recipe needs no promoting.
OPTIONS = [name for name in Options.model_fields if name not in ("promote", "require_ran")]
SETTINGS = ["format", *OPTIONS, *Rules.model_fields]
PLURALS = {"formats": "format", "engines": "engine"}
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
        document = read_document(path)
        top = _known_fields(document, ["defaults", "models", *LIMITS]) if document else {}
        defaults = _known_fields(top["defaults"], SETTINGS) if "defaults" in top else {}
        items = top["models"].items() if "models" in top else []
        entries = [_entry(item, defaults, path.parent) for item in items]
    _refuse_overlaps(entries, items)
    return Watchlist(tuple(entries), **{name: _limit(top[name]) for name in LIMITS if name in top})


def _known_fields(mapping: Value, known: Collection[str]) -> Fields:
    fields: Fields = {}
    for typed, value in mapping.fields().items():
        name = PLURALS.get(typed, typed)
        if name in fields:
            raise value.mistake(f"{name} is given twice.", "Remove one.")
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            fix = f"Did you mean {close[0]}?" if close else SEE_DOCS
            if name in SETTINGS:
                fix = "Indent it under `defaults:` or a `- model:`."
            raise value.mistake(f"there is no setting {typed!r} here.", fix)
        fields[name] = value
    return fields


def _entry(item: Value, defaults: Fields, folder: Location) -> Entry:
    own = _known_fields(item, ["model", *SETTINGS]) if item.is_mapping else {"model": item}
    if "model" not in own:
        raise item.mistake("this entry names no model.", "Start it with `- model: org/name`.")
    model, revision = _model(own["model"], folder)
    # One kind of budget replaces the other.
    replaced = {"bits", "max_kl"} if own.keys() & {"bits", "max_kl"} else set()
    if is_pattern(model):
        replaced.add("trust_remote_code")
    inherited = {name: value for name, value in defaults.items() if name not in replaced}
    # An empty value takes a default away.
    fields = {name: value for name, value in (inherited | own).items() if not value.is_empty}

    options = _options(fields, item, folder)
    rules = _validated(Rules, fields, item)
    if "format" not in fields:
        raise item.mistake(f"{model} has no formats.", "Add `formats: [fp8]` here or to defaults.")
    with _at(fields["format"]):
        formats = parse_formats([each.text() for each in fields["format"].items()])
    with _at(fields.get("bits", item)):
        for format in formats:
            refuse_impossible_budget(format, options.get("bits"))
    if is_pattern(model) and options.get("trust_remote_code"):
        raise fields["trust_remote_code"].mistake(
            "a pattern can't trust code that has yet to be written.", "List that model by name."
        )
    for gate in ("max_kl_increase", "max_perplexity_increase"):
        if gate in fields and "evaluation" not in options:
            raise fields[gate].mistake(
                f"{gate} compares releases on the same text.", "Name that text with `evaluation`."
            )
    local = folder if isinstance(folder, Path) else None
    return Entry(model, revision, tuple(formats), options, rules, local)


def _model(value: Value, folder: Location) -> tuple[str, str | None]:
    text = value.text()
    if "*" in text and text.startswith(("/", ".", "~", "s3://")):
        raise value.mistake("patterns work only on the hub.", "List each folder by name.")
    with _at(value):
        if not is_pattern(pattern := HUB_URL.sub("", text)):
            return parse_model(_beside(folder, text))
    if not re.fullmatch(r"[\w.-]+/[\w.*-]+", pattern, re.ASCII):
        raise value.mistake(f"{text!r} is no pattern.", "Name one organisation, as in Qwen/Qwen3*.")
    return pattern, None


def _options(fields: Fields, item: Value, folder: Location) -> dict[str, Any]:
    options = _validated(Options, fields, item).model_dump(exclude_unset=True)
    if "engine" in options:
        with _at(fields["engine"]):
            engines = (str(parse_engine(engine)) for engine in options["engine"])
            options["engine"] = list(dict.fromkeys(engines))
    if "calibration" in options:
        options["calibration"] = [_beside(folder, source) for source in options["calibration"]]
    if "evaluation" in options:
        options["evaluation"] = _beside(folder, options["evaluation"])
    return options


def _beside(folder: Location, text: str) -> str:
    """Relative paths start at the watch list, whichever folder a process runs in."""
    if not isinstance(folder, Path):
        return str(folder / text[2:]) if text.startswith("./") else text
    is_path = text.startswith(".") or (text != "self" and os.path.lexists(folder / text))
    return os.path.normpath(folder / text) if is_path else text


def _validated(model: type[Options] | type[Rules], fields: Fields, item: Value) -> Any:
    values = {name: fields[name].plain() for name in model.model_fields if name in fields}
    try:
        return model.model_validate(values)
    except ValidationError as error:
        mistake = error.errors()[0]
        reason = re.sub(r"^(Value error,|Input|List) ", "", mistake["msg"])
        if not mistake["loc"]:
            raise item.mistake(f"{reason}.", SEE_DOCS) from None
        name = str(mistake["loc"][0])
        # A command may hold a token.
        cause = (
            f"{name} {reason}."
            if name == "command"
            else f"{name} can't be {values[name]!r}: it {reason}."
        )
        raise fields[name].mistake(cause, SEE_DOCS) from None


def _limit(value: Value) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", value.text()):
        raise value.mistake(f"{value.text()!r} is not a whole number above 0.", SEE_DOCS)
    return int(value.text())


def _refuse_overlaps(entries: list[Entry], items: list[Value]) -> None:
    """A model may have several entries, to give its formats different options."""
    first_lines: dict[tuple[str, str], int] = {}
    revisions: dict[str, str | None] = {}
    for entry, item in zip(entries, items, strict=True):
        model = comparable(entry.model)
        if revisions.setdefault(model, entry.revision) != entry.revision:
            raise item.mistake(f"{entry.model} is listed at two revisions.", "Keep one.")
        for format in entry.formats:
            if line := first_lines.get((model, format)):
                cause = f"{entry.model} in {format} is on line {line} already."
                raise item.mistake(cause, "Keep one of them.")
            first_lines[model, format] = item.line


@contextmanager
def _at(value: Value) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        if refusal.cause.startswith(value.file):
            raise
        raise value.mistake(refusal.cause, refusal.fix) from None
