"""The pointer from a model and format to its published checkpoint.

A pointer is a log, `published/MODEL/FORMAT/NUMBER.json`, and the highest number is current.
Creating one file moves it, so a move is atomic on S3 too, and the history comes free.
"""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from quant_pipeline.errors import Refusal
from quant_pipeline.facts import ReleaseFacts
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.fs.faults import explain_storage_faults
from quant_pipeline.fs.files import Location, create_json, list_files, read_json, write_json
from quant_pipeline.hub.names import is_on_hub, parse_model
from quant_pipeline.request import Request
from quant_pipeline.store.artifacts import Artifact, FailedArtifact, MissingArtifact, Store


@dataclass(frozen=True)
class Release:
    model: str
    format: str
    revision: str
    # The digest of the source's files, which a change to its model card leaves as it is.
    content: str
    # The artifact that holds the checkpoints, and each layout's folder in it.
    stage: str
    key: str
    checkpoints: dict[str, str]
    # The keys of the artifacts that it was made from, by stage.
    artifacts: dict[str, str]
    request: dict[str, Any]
    # The `ReleaseFacts` of whichever release of ours wrote it, kept whole.
    facts: dict[str, Any]
    number: int = 0
    time: str = ""
    # Set by a rollback: the number of the release that this one repeats.
    restores: int | None = None


_RELEASE = TypeAdapter(Release)


def publishing(store: Store, model: str, format: str) -> FileLock:
    """Held while a pointer and its output move, so that both end up with the same release."""
    return store.lock("publishing", value_digest([model, format]))


def publish(
    store: Store,
    request: Request,
    content: str,
    checkpoint: Artifact,
    artifacts: dict[str, str],
    facts: ReleaseFacts,
) -> Release:
    """Point at `checkpoint`, whose folders are the layouts. Doing so twice changes nothing."""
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
    """Point at release `number` again; by default at the one before the current checkpoint's."""

    def choose(releases: list[Release]) -> Release:
        if not releases:
            raise Refusal(f"{model} is not published in {format}.", "See `quant-pipeline list`.")
        wanted = _number_before(releases[-1]) if number is None else number
        target = next((release for release in releases if release.number == wanted), None)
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
                f"The files of release {wanted} are missing or damaged, perhaps removed by `gc`.",
                "Choose another with --to. `quant-pipeline list --history` shows which remain.",
            ) from None
        return replace(target, restores=target.restores or target.number)

    return _move(store, model, format, choose)


def rollback_order(releases: list[Release]) -> Iterator[Release]:
    """The current release, and those that one rollback after another would return to."""
    by_number = {release.number: release for release in releases}
    release = releases[-1] if releases else None
    while release:
        yield release
        release = by_number.get(_number_before(release))


def _number_before(release: Release) -> int:
    # Counted from the restored release, so that rolling back twice goes back twice.
    return (release.restores or release.number) - 1


def _move(
    store: Store, model: str, format: str, choose: Callable[[list[Release]], Release]
) -> Release:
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
    with explain_storage_faults(store.url):
        write_json(store.root / "delivered" / _delivery_names(output)[0], key)


def last_delivered(store: Store, output: str) -> str | None:
    """The key of the release that was last put there."""
    with explain_storage_faults(store.url):
        notes = (read_json(store.root / "delivered" / name) for name in _delivery_names(output))
        return next(filter(None, notes), None)


def _delivery_names(output: str) -> list[str]:
    """A folder has many spellings. Version 0.1.0 kept its note under the one that was typed."""
    place = output if "://" in output else os.path.realpath(Path(output).expanduser())
    return [value_digest(place), value_digest(output)]


def history(store: Store, model: str, format: str) -> list[Release]:
    """Oldest first."""
    with explain_storage_faults(store.url):
        return [_read(path) for path in _entries(_model_folder(store, model) / format)]


def current(store: Store, model: str, format: str) -> Release | None:
    with explain_storage_faults(store.url):
        paths = _entries(_model_folder(store, model) / format)
        return _read(paths[-1]) if paths else None


def all_current(store: Store, model: str | None = None) -> list[Release]:
    """What is published now, for one model or for all."""
    folder = _model_folder(store, model) if model else store.root / "published"
    with explain_storage_faults(store.url):
        latest = {str(path.parent): path for path in _entries(folder)}
        return [_read(path) for path in latest.values()]


def published_name(store: Store, text: str) -> str:
    """The name that a typed model is published under. The hub ignores letter case."""
    name, _ = parse_model(text)
    if not is_on_hub(name) or all_current(store, name):
        return name
    names = (release.model for release in all_current(store))
    return next((other for other in names if other.lower() == name.lower()), name)


def _model_folder(store: Store, model: str) -> Location:
    # Readable, yet one harmless path segment whatever the name holds.
    readable = re.sub(r"[^A-Za-z0-9_-]+", "-", model).strip("-")[-80:]
    return store.root / "published" / f"{readable}-{value_digest(model)[:8]}"


def _entries(folder: Location) -> list[Location]:
    return [folder / name for name in list_files(folder) if re.search(r"(^|/)\d{6}\.json$", name)]


def _read(path: Location) -> Release:
    try:
        return _RELEASE.validate_python(read_json(path))
    except ValidationError as error:
        raise Refusal(
            f"The published pointer {path} is damaged.", "Restore the file, or remove it."
        ) from error
