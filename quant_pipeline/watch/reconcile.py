"""Compares the watch list with the published releases, to find which runs are due."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from quant_pipeline.formats.folding import settled_fold
from quant_pipeline.fs import files
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.hub.names import is_on_hub
from quant_pipeline.process.libraries import EVERY, versions
from quant_pipeline.schema.output_names import output_for
from quant_pipeline.schema.request import Options, with_stored_fold
from quant_pipeline.schema.steps import STEPS
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import Release, current, history, last_delivered
from quant_pipeline.watch.entries import Watchlist
from quant_pipeline.watch.recipes import RECIPE
from quant_pipeline.watch.survey import Survey

# Only these files under `task_path` count. A run may write caches there, which must not trigger
# another run.
TASK_FILES = (".yaml", ".py")


@dataclass(frozen=True)
class Target:
    """A checkpoint that the watch list asks for."""

    model: str
    format: str
    revision: str
    content: str
    options: Options
    # A digest of everything that could change a run's outcome. A refused run isn't retried until
    # this changes.
    inputs: str


def list_targets(watchlist: Watchlist, survey: Survey) -> Iterator[Target]:
    state_of = cache(_state_of)
    code = [versions(EVERY), *(step.version for step in STEPS)]
    for key, entries in survey.watched(watchlist).items():
        sighting = survey.sightings.get(key)
        if sighting is None or not sighting.content:
            continue
        for format in dict.fromkeys(format for entry in entries for format in entry.formats):
            entry = next(entry for entry in entries if format in entry.formats)
            options = Options(**entry.options)
            file_states = [
                state_of(data) for data in (*options.calibration, options.evaluation or "")
            ]
            file_states += [_state_of(options.task_path, TASK_FILES)] if options.task_path else []
            inputs = [sighting.content, entry.options, entry.rules.model_dump(), file_states, code]
            yield Target(
                sighting.name,
                format,
                sighting.revision,
                sighting.content,
                options,
                value_digest(inputs),
            )


def _state_of(source: str, endings: tuple[str, ...] = ("",)) -> Any:
    """Return a value that changes when a data or task file is created or edited."""
    if is_on_hub(source):
        return None
    with suppress(Exception):  # The run will report what is wrong with the source.
        path = files.locate(source)
        states = {"": files.file_state(path)} if path.is_file() else files.list_files(path)
        return value_digest(
            [state.stamp for name, state in states.items() if name.endswith(endings)]
        )
    return None


def is_settled(store: Store, target: Target) -> bool:
    """Return whether the target is published, or someone has rolled it back or promoted another."""
    release = current(store, target.model, target.format)
    if release is None or not store.holds(release.stage, release.key):
        return False
    if release.restores:
        releases = history(store, target.model, target.format)
        withdrawn = [earlier for earlier in releases if not earlier.restores][-1]
        return _satisfies(withdrawn, target) or _satisfies(release, target)
    if output := target.options.output:
        place = output_for(output, target.model, target.format)
        if last_delivered(store, place) != release.key:
            return False
    return _satisfies(release, target)


def _satisfies(release: Release, target: Target) -> bool:
    """Return whether a release has the target's source files and recipe, or was promoted."""
    # If the list sets no calibration size, any size matches, since it depends on the machine.
    names = [n for n in RECIPE if n not in ("samples", "length") or getattr(target.options, n)]
    published = Options.model_construct(**with_stored_fold(release.request))
    if release.request.get("engine_reason") and "engine" not in target.options.model_fields_set:
        names.remove("engine")  # The list names no engine, so the run chose one itself.
    fold = settled_fold(target.options.fold, target.format)
    listed = target.options.model_copy(update={"fold": fold})
    same_recipe = all(getattr(published, name) == getattr(listed, name) for name in names)
    return release.content == target.content and (same_recipe or published.promote)
