"""`--recipe`, which rebuilds the request that made a release from its recipe.yaml."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from quant_pipeline.checkpoint.config import has_experts
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.cli.options import Invocation
from quant_pipeline.data.dataset import source_identity
from quant_pipeline.data.hub import HubDataset
from quant_pipeline.data.rows import normalize_name
from quant_pipeline.data.sources import SELF, open_source
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import parse_format
from quant_pipeline.formats.folding import (
    former_equivalent,
    formerly_head_rotated,
    formerly_smoothed,
)
from quant_pipeline.hub.fetch import ModelRef, former_revision, resolve_model
from quant_pipeline.hub.names import ALIAS, alias
from quant_pipeline.process.libraries import versions
from quant_pipeline.release.recipe_file import (
    FILE,
    RecipeFile,
    kept_in,
    read_recipe,
)
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding
from quant_pipeline.schema.request import BUDGETS, Options, flag, parse_options
from quant_pipeline.watch.entries import Watchlist
from quant_pipeline.watch.recipes import RECIPE, freeze_request

# These options run third-party code, so they must be typed. A recipe file can't turn them on.
RUNS_CODE = ("trust_remote_code", "task_path", "engine_arg")
ROWS_SEARCHED = 100


def refuse_other_recipe(recipe: RecipeFile, invocation: Invocation) -> None:
    if invocation.typed_formats not in ([], [recipe.format]):
        raise Refusal(f"The recipe is for {recipe.format}.", "Leave out --format.")
    if "like" in invocation.options:
        raise Refusal("--recipe and --like each choose the formats.", "Leave one of them out.")


def recipe_request(
    recipe: RecipeFile,
    path: Path,
    model: str | None,
    typed: Mapping[str, Any],
    watchlist: Watchlist,
    source: ModelRef | None = None,
) -> tuple[ModelRef, Options]:
    """Return the model and options that reproduce `recipe`. The `typed` options take precedence.

    A recipe names private files only by aliases, so they are looked for in the working folder and
    beside the recipe. If they are elsewhere, the user has to type their paths. `source` replaces
    the recipe's model, without a comparison of their files.
    """
    for name in RUNS_CODE:
        if recipe.options.get(name) and name not in typed:
            value = recipe.options[name]
            shown = f" {' '.join(map(repr, value))}" if isinstance(value, list) else ""
            raise Refusal(
                f"The recipe was made with {flag(name)}{shown}.", "Give it again if you trust it."
            )
    beside = path if path.is_dir() else path.parent
    recorded_options = parse_options(recipe.options)
    found: dict[str, Any] = {}
    if recorded_options.fold is None:
        found["fold"] = bool(
            formerly_smoothed(recorded_options.method, _calibrated_formats(recipe))
        )
    if "calibration" not in typed:
        pairs = zip(
            recorded_options.calibration, chain(recipe.text.calibration, repeat(None)), strict=False
        )
        found["calibration"] = [
            _find_data(name, pin, recorded_options, beside, "calibration") for name, pin in pairs
        ]
    if recorded_options.evaluation and "evaluation" not in typed:
        found["evaluation"] = _find_data(
            recorded_options.evaluation,
            recipe.text.evaluation,
            recorded_options,
            beside,
            "evaluation",
        )
    budget = dict.fromkeys(BUDGETS) if typed.keys() & {*BUDGETS} else {}
    options = parse_options(recipe.options | found | budget | dict(typed))
    if ALIAS.fullmatch(options.column or ""):
        options = options.model_copy(update={"column": _column(options)})
    source = source or _find_model(recipe, model, beside)
    entry = watchlist.entry_for(source.name, recipe.format)
    watched = freeze_request(source, recipe.format, options.model_dump(exclude_none=True), entry)
    for name in RECIPE:
        if getattr(options, name) is None and getattr(watched, name) is not None:
            cause = f"The watch list sets {name} for {source.name}, and the recipe doesn't."
            raise Refusal(cause, "Run it with another QUANT_PIPELINE_HOME.")
    return source, options


def differences(recipe: RecipeFile, model: ModelRef, checkpoint: str | None) -> Iterator[Finding]:
    """Warn of each reason why this run's weights may not be byte-identical to the recipe's."""
    pairs: dict[str, tuple[str | None, str | None]] = {}
    libraries = versions(recipe.libraries)
    if not _is_its_revision(recipe, model):
        pairs["the model's revision"] = recipe.revision, model.revision
    if checkpoint and Path(checkpoint, FILE).exists():
        remade = read_recipe(Path(checkpoint))
        pairs["the tokens' digest"] = recipe.text.digest[:16], remade.text.digest[:16]
        if images := _images_digest(recipe):
            pairs["the images' digest"] = images, _images_digest(remade)
        pairs["the device"] = recipe.made_on, remade.made_on
        libraries = remade.libraries
    pairs |= {
        name: (recorded, libraries.get(name, "none")) for name, recorded in recipe.libraries.items()
    }
    for subject, (recorded, current) in pairs.items():
        if recorded != current:
            message = (
                f"The recipe has {recorded}, and this run {current}, so the weights may differ."
            )
            yield rules.RECIPE_DIFFERS.warning(subject, message)
    if recipe.options.get("fold") is None:
        yield from _former_folds(recipe)
        if checkpoint and Path(checkpoint, FILE).exists():
            yield from _former_experts(Path(checkpoint))
            if "nvfp4" in _calibrated_formats(recipe):
                message = "They now have more headroom than the recipe's, so the files differ."
                yield rules.RECIPE_DIFFERS.warning("NVFP4's input scales", message)
            searched = _calibrated_formats(recipe) & {"int4_awq", "nvfp4a16"}
            if searched and recipe.options.get("method") == "max":
                message = "Its scale search now sums in another order, so the weights may differ."
                yield rules.RECIPE_DIFFERS.warning("--method max", message)


def _images_digest(recipe: RecipeFile) -> str:
    pins = (*recipe.text.calibration, recipe.text.evaluation)
    return ", ".join(
        str(pin["images"]) for pin in pins if isinstance(pin, Mapping) and "images" in pin
    )


def _former_folds(recipe: RecipeFile) -> Iterator[Finding]:
    """Warn if a recipe that predates `fold` was transformed in a way that can't be reproduced."""
    method, formats = parse_options(recipe.options).method, _calibrated_formats(recipe)
    if rotated := formerly_head_rotated(method, formats):
        message = (
            f"The recipe's {', '.join(sorted(rotated))} layers were made with a rotation of the "
            "attention heads, which is no longer applied, so the weights differ."
        )
        yield rules.RECIPE_DIFFERS.warning("head rotation", message)
    elif former_equivalent(method, formats) is None:
        smoothed = formerly_smoothed(method, formats)
        message = (
            f"The recipe smoothed only its {', '.join(sorted(smoothed))} layers, and --fold "
            "smooths those of every format, so the weights may differ."
        )
        yield rules.RECIPE_DIFFERS.warning("--fold", message)


def _former_experts(checkpoint: Path) -> Iterator[Finding]:
    """Warn if the model has experts, since a recipe that predates `fold` also predates groups."""
    if has_experts(read_config(checkpoint)):
        message = (
            "The recipe's experts were calibrated one at a time. They now run in groups, which "
            "sum in another order, so the weights may differ."
        )
        fix = "For the same bytes, use the earlier release's files, or `rollback` to it."
        yield rules.RECIPE_DIFFERS.warning("routed experts", message, fix)


def _calibrated_formats(recipe: RecipeFile) -> set[str]:
    return parse_options(recipe.options).calibrated_formats(parse_format(recipe.format))


def _find_model(recipe: RecipeFile, typed: str | None, beside: Path) -> ModelRef:
    """Find the recipe's source model, and refuse one whose files differ from the recorded ones."""
    if recipe.kept_in == "hub" and typed in (None, recipe.model):
        return resolve_model(f"{recipe.model}@{recipe.revision}")
    if not (place := typed or _nearby(recipe.model, beside)):
        cause = f"The recipe was made from a folder named {recipe.model}, and none is here."
        raise Refusal(cause, "Give its path or URL as MODEL.")
    model = resolve_model(place)
    # The hub, S3 and a folder give the same files different revisions, so only compare like kinds.
    if kept_in(model.name) == recipe.kept_in and not _is_its_revision(recipe, model):
        cause = f"{model.name} holds other files than those that the recipe was made from."
        raise Refusal(cause, "Give that model, or leave out --recipe.")
    return model


def _is_its_revision(recipe: RecipeFile, model: ModelRef) -> bool:
    if model.revision == recipe.revision:
        return True
    return kept_in(model.name) != "hub" and former_revision(model.name) == recipe.revision


def _column(options: Options) -> str:
    for text in (*options.calibration, options.evaluation):
        if text and text != SELF and (name := _column_of(text, options.column)):
            return name
    cause = "The recipe was made with --column, and the data has no column of that name."
    raise Refusal(cause, "Give --column again.")


def _column_of(text: str, aliased: str | None) -> str | None:
    """Find the column that the recipe's alias stands for, among a data source's first rows."""
    rows = islice(open_source(text).rows(None), ROWS_SEARCHED)
    names = (str(name) for row in rows if isinstance(row.value, Mapping) for name in row.value)
    return next(
        (name for name in names if aliased in (alias(name), alias(normalize_name(name)))), None
    )


def _find_data(name: str, pin: Any, recorded_options: Options, beside: Path, option: str) -> str:
    """Find one of the recipe's data sources, and verify it against its recorded digests."""
    if name == SELF:
        return name
    if isinstance(pin, Mapping) and "hub" in pin:
        return HubDataset(pin["hub"], *map(pin.get, ("commit", "config", "split"))).address
    if not (place := _nearby(name, beside)):
        cause = f"The recipe's data, {name}, is neither in this folder nor beside the recipe."
        raise Refusal(cause, f"Give its path or URL with {flag(option)}.")
    pin = pin if isinstance(pin, Mapping) else {}
    # The recorded digests cover the rows' images only if the model took images as input.
    if "images" in pin and ALIAS.fullmatch(recorded_options.column or ""):
        recorded_options = recorded_options.model_copy(
            update={"column": _column_of(place, recorded_options.column)}
        )
    current = source_identity(place, recorded_options, with_images="images" in pin)
    if any(current.get(key) != pin.get(key) for key in ("files", "images")):
        cause = f"{place} has changed since the recipe was made, or its digest can't be verified."
        raise Refusal(cause, f"Give the data with {flag(option)}, even if it is this file.")
    return place


def _nearby(name: str, beside: Path) -> str | None:
    folders = (Path.cwd(), beside)
    places = [folder / Path(name).name for folder in folders]
    places += [path for folder in folders for path in folder.iterdir() if alias(path.name) == name]
    return next((str(place.absolute()) for place in places if place.exists()), None)
