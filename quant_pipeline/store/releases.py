"""The pointer from a model and format to its published checkpoint.

A pointer is a log, `published/MODEL/FORMAT/NUMBER.json`, and the highest number is current.
Creating one file moves it, so a move is atomic on S3 too, and the log is the history.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from quant_pipeline.errors import Refusal
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.fs.faults import explain_storage_faults
from quant_pipeline.fs.files import Location, create_json, list_files, read_json, write_json
from quant_pipeline.hub.names import is_on_hub, parse_model
from quant_pipeline.schema.facts import ReleaseFacts
from quant_pipeline.schema.request import Request
from quant_pipeline.store.artifacts import Artifact, FailedArtifact, MissingArtifact, Store


@dataclass(frozen=True)
class Release:
    model: str
    format: str
    revision: str
    # The digest of the source model's files, excluding its model card.
    content: str
    # The artifact that holds the checkpoints, and each layout's folder in it.
    stage: str
    key: str
    checkpoints: dict[str, str]
    # The keys of the artifacts that the release was built from, by stage.
    artifacts: dict[str, str]
    request: dict[str, Any]
    # The `ReleaseFacts`, untyped so that another version's fields are preserved.
    facts: dict[str, Any]
    number: int = 0
    time: str = ""
    # Set by a rollback: the number of the release that this one repeats.
    restores: int | None = None


@dataclass(frozen=True)
class Pointer:
    current: Release
    # The release that a run last published. After a rollback, this is the one that was withdrawn.
    last_made: Release


_RELEASE = TypeAdapter(Release)


def publishing(store: Store, model: str, format: str) -> FileLock:
    """Return the lock to hold while updating a pointer and its output, so that the two agree."""
    return store.lock("publishing", value_digest([model, format]))


def publish(
    store: Store,
    request: Request,
    content: str,
    checkpoint: Artifact,
    artifacts: dict[str, str],
    facts: ReleaseFacts,
) -> Release:
    """Move the pointer to `checkpoint`, which has a folder for each layout. This is idempotent."""
    if not checkpoint.outcome.passed:
        raise FailedArtifact(checkpoint.stage, checkpoint.outcome)
    layouts = sorted({name.partition("/")[0] for name in checkpoint.files if "/" in name})
    release = Release(
        model=request.model,
        format=request.format,
        revision=request.revision,
        content=content,
        stage=checkpoint.stage,
        key=checkpoint.key,
        checkpoints={layout: f"{checkpoint.url}/{layout}" for layout in layouts},
        artifacts=artifacts,
        request=request.model_dump(mode="json"),
        facts=dict(facts),
    )
    return _move(store, request.model, request.format, lambda _: release)


def roll_back(store: Store, model: str, format: str, number: int | None = None) -> Release:
    """Move the pointer back to release `number`, or by default to the one before the current."""

    def choose(releases: list[Release]) -> Release:
        if not releases:
            raise Refusal(f"{model} is not published in {format}.", "See `quant-pipeline list`.")
        target_number = _number_before(releases[-1]) if number is None else number
        target = next((release for release in releases if release.number == target_number), None)
        if target is None:
            raise Refusal(
                f"{model} in {format} has no "
                + ("earlier release." if number is None else f"release {number}."),
                "See `quant-pipeline list --history`.",
            )
        try:
            store.open(target.stage, target.key)
        except MissingArtifact:
            raise Refusal(
                f"The files of release {target_number} are missing or damaged, "
                "perhaps removed by `gc`.",
                "Choose another with --to. `quant-pipeline list --history` shows which remain.",
            ) from None
        return replace(target, restores=target.restores or target.number)

    return _move(store, model, format, choose)


def rollback_order(releases: list[Release]) -> Iterator[Release]:
    """Yield the current release, and then each release that repeated rollbacks would restore."""
    by_number = {release.number: release for release in releases}
    release = releases[-1] if releases else None
    while release:
        yield release
        release = by_number.get(_number_before(release))


def _number_before(release: Release) -> int:
    # Count from the restored release, so that two rollbacks go back two releases.
    return (release.restores or release.number) - 1


def _move(
    store: Store, model: str, format: str, choose: Callable[[list[Release]], Release]
) -> Release:
    """Append the release that `choose` picks to the log, and retry if another writer wins."""
    while True:
        releases = history(store, model, format)
        chosen = choose(releases)
        if releases and releases[-1].checkpoints == chosen.checkpoints:
            return releases[-1]
        release = replace(
            chosen,
            number=releases[-1].number + 1 if releases else 1,
            time=datetime.now(UTC).isoformat(timespec="seconds"),
        )
        path = _model_folder(store, model) / format / f"{release.number:06}.json"
        with explain_storage_faults(store.url):
            if create_json(path, _RELEASE.dump_python(release)):
                return release


def note_delivery(store: Store, output: str, key: str) -> None:
    """Record in the store that the release artifact `key` was delivered to `output`."""
    with explain_storage_faults(store.url):
        write_json(store.root / "delivered" / _delivery_names(output)[0], key)


def last_delivered(store: Store, output: str) -> str | None:
    """Return the key of the release artifact that was last delivered to `output`."""
    with explain_storage_faults(store.url):
        notes = (read_json(store.root / "delivered" / name) for name in _delivery_names(output))
        return next(filter(None, notes), None)


def _delivery_names(output: str) -> list[str]:
    """Return the file names that an output's delivery record may have, with the current one first.

    The record is named by the resolved path. Version 0.1.0 named it by the path as it was typed.
    """
    place = output if "://" in output else os.path.realpath(Path(output).expanduser())
    return [value_digest(place), value_digest(output)]


def history(store: Store, model: str, format: str) -> list[Release]:
    """Return every release of a model in a format, oldest first."""
    with explain_storage_faults(store.url):
        return [_read(*entry) for entry in _entries(_model_folder(store, model) / format)]


def current(store: Store, model: str, format: str) -> Release | None:
    with explain_storage_faults(store.url):
        log = _entries(_model_folder(store, model) / format)
        return _read(*log[-1]) if log else None


def all_current(store: Store, model: str | None = None) -> list[Release]:
    """Return the current release in each format, for one model or for all models."""
    folder = _model_folder(store, model) if model else store.root / "published"
    with explain_storage_faults(store.url):
        return [_read(*log[-1]) for log in _logs(folder)]


def all_pointers(store: Store) -> tuple[list[Pointer], list[Refusal]]:
    """Return every pointer that can be read, and a refusal for each that is damaged."""
    pointers, damaged = [], []
    with explain_storage_faults(store.url):
        for log in _logs(store.root / "published"):
            made = (release for entry in reversed(log) if not (release := _read(*entry)).restores)
            try:
                latest = _read(*log[-1])
                pointers.append(Pointer(latest, next(made, latest)))
            except Refusal as refusal:
                damaged.append(refusal)
    return pointers, damaged


def published_name(store: Store, text: str) -> str:
    """Return the name under which a model is published.

    Hub names match in any letter case. So does the last part of any name, which reports show.
    """
    name, _ = parse_model(text)
    if all_current(store, name):
        return name
    names = sorted({release.model for release in all_current(store)})
    matches = [other for other in names if is_on_hub(other) and other.lower() == name.lower()] or [
        other for other in names if other.rpartition("/")[2].lower() == text.strip().lower()
    ]
    if len(matches) > 1:
        raise Refusal(f"{text} could be {' or '.join(matches)}.", "Give the whole name.")
    return matches[0] if matches else name


def _model_folder(store: Store, model: str) -> Location:
    # The name stays readable, but is one safe path segment whatever characters the model's has.
    readable = re.sub(r"[^A-Za-z0-9_-]+", "-", model).strip("-")[-80:]
    return store.root / "published" / f"{readable}-{value_digest(model)[:8]}"


def _entries(folder: Location) -> list[tuple[Location, str]]:
    """Return the path and the stamp of each log entry below `folder`, in order."""
    states = list_files(folder)
    names = (name for name in states if re.search(r"(^|/)\d{6}\.json$", name))
    return [(folder / name, states[name].stamp) for name in names]


def _logs(folder: Location) -> list[list[tuple[Location, str]]]:
    logs = defaultdict(list)
    for path, stamp in _entries(folder):
        logs[str(path.parent)].append((path, stamp))
    return list(logs.values())


# Every sensor tick reads every pointer. With the cache, that is one listing and no download.
@lru_cache(maxsize=20_000)
def _read(path: Location, stamp: str) -> Release:
    try:
        return _RELEASE.validate_python(read_json(path))
    except ValidationError as error:
        raise Refusal(
            f"The published pointer {path} is damaged.", "Restore the file, or remove it."
        ) from error
