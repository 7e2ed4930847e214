"""Validates a watch list's settings with pydantic, and gives each error a line number."""

import difflib
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError, ValidationInfo, field_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.files import Location
from quant_pipeline.hub.names import HUB_URL, parse_model
from quant_pipeline.schema.request import Options, parse_formats
from quant_pipeline.watch.entries import Rules, Watchlist, is_pattern
from quant_pipeline.watch.yaml_file import Fields, Items, Mistake, setting_name

SEE_DOCS = "docs/operations.md describes every setting."
# A list can't set these three: its gates decide which engines must run, and its recipe is always
# the one that publishes.
OPTIONS = [name for name in Options.model_fields if name not in ("promote", "trial", "require_ran")]
SETTINGS = ["format", *OPTIONS, *Rules.model_fields]
# These count as given even when misspelt, or their absence would be reported as a second mistake.
ESSENTIAL = ("defaults", "models", "model", "format", "evaluation")

Model = TypeVar("Model", bound=BaseModel)


class Limits(BaseModel):
    max_active_runs: int = Field(default=Watchlist.max_active_runs, gt=0)
    checks_per_tick: int = Field(default=Watchlist.checks_per_tick, gt=0)


class Settings(Options, Rules):
    """One entry, merged with the defaults. The validation context is the watch list's folder."""

    # The name or pattern, and the revision if one follows an `@`.
    model: tuple[str, str | None] = ("", None)
    format: tuple[str, ...] = ()

    @field_validator("model", mode="plain")
    @classmethod
    def _name_and_revision(cls, text: Any, info: ValidationInfo) -> tuple[str, str | None]:
        if not (text and isinstance(text, str)):
            raise ValueError("should be one name")
        if "*" in text and text.startswith(("/", ".", "~", "s3://")):
            raise Refusal("patterns work only on the hub.", "List each folder by name.")
        if not is_pattern(pattern := HUB_URL.sub("", text)):
            return parse_model(_relative_to(info.context, str(text)))
        if not re.fullmatch(r"[\w.-]+/[\w.*-]+", pattern, re.ASCII):
            raise Refusal(
                f"{text!r} is not a valid pattern.", "Name one organisation, as in Qwen/Qwen3*."
            )
        return str(pattern), None

    @field_validator("format", mode="before")
    @classmethod
    def _format_names(cls, names: Any) -> list[str]:
        return parse_formats(names if isinstance(names, list) else [names])

    @field_validator("engine")
    @classmethod
    def _engine_names(cls, engines: list[str]) -> list[str]:
        return list(dict.fromkeys(str(parse_engine(engine)) for engine in engines))

    @field_validator("calibration", "evaluation", "like")
    @classmethod
    def _sources_beside_list(cls, sources: Any, info: ValidationInfo) -> Any:
        if isinstance(sources, str):
            return _relative_to(info.context, sources)
        return [_relative_to(info.context, source) for source in sources]

    @field_validator("output", "task_path")
    @classmethod
    def _folder_beside_list(cls, path: str, info: ValidationInfo) -> str:
        if "://" in path or not isinstance(info.context, Path):
            return path
        return os.path.normpath(info.context / Path(path).expanduser())

    @field_validator("adapter", mode="before")
    @classmethod
    def _folders_beside_list(cls, paths: Any, info: ValidationInfo) -> Any:
        items = paths if isinstance(paths, list) else [paths]
        return [cls._folder_beside_list(path, info) for path in items]

    # This validator comes last, so that it wraps all the others.
    @field_validator("*", mode="wrap")
    @classmethod
    def _collect_refusals(cls, value: Any, parse: Callable, info: ValidationInfo) -> Any:
        try:
            # Several validators call `str` on their input, which would hide a nested value.
            for item in value if isinstance(value, list) else [value]:
                is_pins = info.field_name == "layer" and isinstance(item, dict)
                if not all(
                    isinstance(part, str) for part in (item.values() if is_pins else [item])
                ):
                    raise Refusal("one value belongs here.", "Check the indentation and quotes.")
            return parse(value)
        except Refusal as refusal:
            raise PydanticCustomError("explained", "{cause} {fix}", vars(refusal)) from None


def known_fields(mapping: Any, known: Collection[str], mistakes: set[Mistake]) -> dict[str, Any]:
    """Return a mapping's values by their standard names, and report the unknown names."""
    if not isinstance(mapping, Fields):
        if mapping is not None:
            cause = "`name: value` lines belong here."
            mistakes.add(Mistake(mapping.line, cause, "Put a space after each colon."))
        return {}
    fields, misspelt = {}, {}
    for key, value in mapping.items():
        if (name := setting_name(key)) in known:
            fields[name] = value
            continue
        fix = SEE_DOCS
        if name in SETTINGS:
            fix = "Indent it under `defaults:` or a `- model:`."
        elif close := difflib.get_close_matches(name, known, n=1):
            fix, misspelt[close[0]] = f"Did you mean {close[0]}?", value
        mistakes.add(Mistake(key.line, f"there is no setting {key!r} here.", fix))
    return {name: misspelt[name] for name in ESSENTIAL if name in misspelt} | fields


def validate(
    model: type[Model], fields: dict[str, Any], line: int, folder: Location, mistakes: set[Mistake]
) -> Model:
    """Report each invalid field and leave it out, so that the valid ones can be checked together.

    A conflict between fields is reported on `line`, and gives a model with no field set.
    """
    fields = {name: value for name, value in fields.items() if value is not None}
    try:
        return model.model_validate(fields, context=folder)
    except ValidationError as invalid:
        errors = invalid.errors()
    if not errors[0]["loc"]:
        mistakes.add(_mistake(errors[0], None, line))
        return model()
    for name, error in {str(error["loc"][0]): error for error in errors}.items():
        value = fields.pop(name)
        in_items = set(_mistakes_in_items(model, name, value, folder))
        mistakes |= in_items or {_mistake(error, value, value.line)}
    return validate(model, fields, line, folder, mistakes)


def _mistakes_in_items(
    model: type[BaseModel], name: str, value: Any, folder: Location
) -> Iterator[Mistake]:
    """Validate a list's items separately, so that each mistake is reported with its own line."""
    for item in value if isinstance(value, Items) and name != "command" else []:
        try:
            model.model_validate({name: [item]}, context=folder)
        except ValidationError as invalid:
            if (error := invalid.errors()[0])["loc"]:
                yield _mistake(error, [item], item.line)


def _mistake(error: ErrorDetails, value: Any, line: int) -> Mistake:
    if error["type"] == "explained":
        return Mistake(line, **error["ctx"])
    cause = re.sub(r"^(Value error,|Input|List) ", "", error["msg"])
    for name in error["loc"][:1]:
        # A command may hold a token, so it is never quoted.
        cause = f"{name} {cause}" if name == "command" else f"{name} can't be {value!r}: it {cause}"
    return Mistake(line, f"{cause}.", SEE_DOCS)


def _relative_to(folder: Any, text: str) -> str:
    """Resolve a relative path against the watch list's folder. Other names are unchanged."""
    if not isinstance(folder, Path):
        return str(folder / text[2:]) if text.startswith("./") else text
    is_path = text.startswith(".") or (text != "self" and os.path.lexists(folder / text))
    return os.path.normpath(folder / text) if is_path else text
