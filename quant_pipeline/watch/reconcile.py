"""Sets what is listed against what is published, and says which runs are due."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from quant_pipeline.formats.folding import settled_fold
from quant_pipeline.fs import files
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.hub.names import is_on_hub
from quant_pipeline.output_names import output_for
from quant_pipeline.process.libraries import EVERY, versions
from quant_pipeline.request import Options, with_stored_fold
from quant_pipeline.steps import STEPS
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import Release, current, history, last_delivered
from quant_pipeline.watch.entries import Watchlist
from quant_pipeline.watch.recipes import RECIPE
from quant_pipeline.watch.survey import Survey

# Not every file under `task_path`: a run may leave caches there, which must not launch it again.
TASK_FILES = (".yaml", ".py")


@dataclass(frozen=True)
class Target:
    """A checkpoint that the watch list asks for."""

    model: str
    format: str
    revision: str
    content: str
    options: Options
    # A digest of all that could change how a run ends. Until it changes, a refusal stands.
    inputs: str


def list_targets(watchlist: Watchlist, survey: Survey) -> Iterator[Target]:
    state_of = cache(_state_of)
    code = [versions(EVERY), *(step.version for step in STEPS)]
    for key, entries in survey.watched(watchlist).items():
        seen = survey.sightings.get(key)
        if seen is None or not seen.content:
            continue
        for format in dict.fromkeys(format for entry in entries for format in entry.formats):
            entry = next(entry for entry in entries if format in entry.formats)
            options = Options(**entry.options)
            texts = [state_of(text) for text in (*options.calibration, options.evaluation or "")]
            texts += [_state_of(options.task_path, TASK_FILES)] if options.task_path else []
            inputs = [seen.content, entry.options, entry.rules.model_dump(), texts, code]
            yield Target(
                seen.name, format, seen.revision, seen.content, options, value_digest(inputs)
            )


def _state_of(source: str, endings: tuple[str, ...] = ("",)) -> Any:
    """Changes when a file or folder of text or tasks appears or is mended."""
    if is_on_hub(source):
        return None
    with suppress(Exception):  # The run says what is wrong with it.
        path = files.locate(source)
        states = {"": files.file_state(path)} if path.is_file() else files.list_files(path)
        return value_digest([one.stamp for name, one in states.items() if name.endswith(endings)])
    return None


def is_settled(store: Store, target: Target) -> bool:
    """Whether it is published, or a person has chosen what is published in its place."""
    release = current(store, target.model, target.format)
    if release is None or not store.holds(release.stage, release.key):
        return False
    if release.restores:
        releases = history(store, target.model, target.format)
        withdrawn = [earlier for earlier in releases if not earlier.restores][-1]
        return _serves(withdrawn, target) or _serves(release, target)
    if output := target.options.output:
        place = output_for(output, target.model, target.format)
        if last_delivered(store, place) != release.key:
            return False
    return _serves(release, target)


def _serves(release: Release, target: Target) -> bool:
    # Left unset, the calibration's size is whatever suited the machine that ran it.
    names = [n for n in RECIPE if n not in ("samples", "length") or getattr(target.options, n)]
    published = Options.model_construct(**with_stored_fold(release.request))
    if release.request.get("engine_reason") and "engine" not in target.options.model_fields_set:
        names.remove("engine")  # The list names none, so the run chose one that suits the recipe.
    fold = settled_fold(target.options.fold, target.format)
    wanted = target.options.model_copy(update={"fold": fold})
    same_recipe = all(getattr(published, name) == getattr(wanted, name) for name in names)
    return release.content == target.content and (same_recipe or published.promote)
