"""The checkpoints that the watch list asks for, and whether a release is one of them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from quant_pipeline.engines.engine import SERVERS
from quant_pipeline.formats.folding import settled_fold
from quant_pipeline.fs import files
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.hub.names import is_on_hub
from quant_pipeline.process.libraries import EVERY, versions
from quant_pipeline.schema.request import Options, Request
from quant_pipeline.schema.steps import STEPS
from quant_pipeline.serving.launcher import launcher_variable
from quant_pipeline.store.releases import Pointer, Release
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
    engines = [os.environ.get(launcher_variable(name)) for name in SERVERS]
    code = [versions(EVERY), engines, *(step.version for step in STEPS)]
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
            file_states += [_state_of(options.like, (".json",))] if options.like else []
            file_states += map(_state_of, options.adapter)
            settings = [key, format, entry.options, entry.rules.model_dump()]
            yield Target(
                sighting.name,
                format,
                sighting.revision,
                sighting.content,
                options,
                value_digest([settings, sighting.content, file_states, code]),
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


def is_published(pointer: Pointer | None, target: Target) -> bool:
    """Return whether the target is current, or someone has rolled it back or promoted another."""
    releases = (pointer.current, pointer.last_made) if pointer else ()
    return any(_satisfies(release, target) for release in releases)


def _satisfies(release: Release, target: Target) -> bool:
    """Return whether a release has the target's source files and recipe, or was promoted."""
    # If the list sets no calibration size, any size matches, since it depends on the machine.
    names = [n for n in RECIPE if n not in ("samples", "length") or getattr(target.options, n)]
    published = Request.from_stored(release.request).as_given
    # Where the list says nothing, the run may have chosen something other than the usual default.
    names = [n for n in names if n not in published.chosen - target.options.model_fields_set]
    fold = settled_fold(target.options.fold, target.format)
    listed = target.options.model_copy(update={"fold": fold})
    same_recipe = all(getattr(published, name) == getattr(listed, name) for name in names)
    return release.content == target.content and (same_recipe or published.promote)
