"""Checks an output, or delivers a release to it, whether it is a folder, S3 or the hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.hub.names import short_name
from quant_pipeline.release.delivery.bucket import check_prefix, files_under_prefix, upload_release
from quant_pipeline.release.delivery.folder import check_folder, copy_release, files_in_folder
from quant_pipeline.release.delivery.record import Sender, Served
from quant_pipeline.release.delivery.repository import (
    check_repository,
    commit_release,
    files_in_repository,
    repository_paths,
)
from quant_pipeline.schema.facts import DeliveryFacts
from quant_pipeline.schema.output_names import HUB, S3, output_for
from quant_pipeline.schema.request import Request
from quant_pipeline.store.artifacts import Artifact, Store
from quant_pipeline.store.releases import Release, last_delivered, note_delivery


@contextmanager
def _as_transient() -> Iterator[None]:
    """Mark an output's refusals as worth a retry, since it can be mended with no edit of a run."""
    try:
        yield
    except Unavailable:
        raise
    except Refusal as refusal:
        raise Unavailable(refusal.cause, refusal.fix) from None


@_as_transient()
def check_output(store: Store, request: Request, is_trial: bool) -> None:
    """Refuse an output that delivery would fail on, before any quantization is done."""
    place, sender = _place(request), _sender(store, request, is_trial)
    if place.startswith(HUB):
        check_repository(place.removeprefix(HUB), sender, request.public)
    elif place.startswith(S3):
        check_prefix(place, sender)
    else:
        check_folder(Path(place), sender)


def read_output(store: Store, request: Request) -> Served:
    """Return the released files in the output, or refuse as a delivery would. Writes nothing."""
    place, sender = _place(request), _sender(store, request, is_trial=False)
    if place.startswith(HUB):
        return files_in_repository(place.removeprefix(HUB), sender, request.public)
    if place.startswith(S3):
        return files_under_prefix(place, sender)
    return files_in_folder(Path(place), sender)


def is_delivered(store: Store, request: Request, release: Release) -> bool:
    """Return whether the request's output holds the whole of `release`, and no other."""
    place, served = _place(request), read_output(store, request)
    manifest = store.manifest(release.stage, release.key)
    if manifest is None or None in served.values():
        # Without digests to compare, the store's record of its deliveries has to do.
        return bool(served) and last_delivered(store, place) == release.key
    if place.startswith(HUB):
        paths = repository_paths(manifest.files, release.facts["layouts"][request.engine[0]])
        return served == {path: manifest.files[file] for path, file in paths.items()}
    return served == manifest.files


@_as_transient()
def deliver(
    store: Store,
    request: Request,
    release: Artifact,
    by_engine: dict[str, str],
    is_trial: bool = False,
) -> DeliveryFacts:
    """Deliver a release to the request's output, and record that in the store. This is idempotent.

    `by_engine` maps each engine to its layout. On the hub, the first engine's layout is at the
    root.
    """
    layouts = [*dict.fromkeys(by_engine[engine] for engine in request.engine)]
    url = place = _place(request)
    sender = _sender(store, request, is_trial)
    if place.startswith(HUB):
        name = place.removeprefix(HUB)
        commit_release(release, name, sender, layouts[0], request.public)
        # Loaders take a repository by its id, and a folder in it by `subfolder`.
        checkpoints = {layouts[0]: name}
    else:
        if place.startswith(S3):
            url = upload_release(release, place, sender, layouts)
        else:
            url = str(copy_release(release, Path(place), sender))
        checkpoints = {layout: f"{url}/{layout}" for layout in layouts}
    note_delivery(store, place, release.key)
    return {"url": url, "checkpoints": checkpoints}


def _place(request: Request) -> str:
    assert request.output
    return output_for(request.output, request.model, request.format)


def _sender(store: Store, request: Request, is_trial: bool) -> Sender:
    @cache
    def released_digests() -> set[str]:
        manifests = filter(None, (store.manifest("release", key) for key in store.keys("release")))
        return {digest for manifest in manifests for digest in manifest.files.values()}

    # Two source folders may have the same name. A digest tells them apart and keeps paths private.
    source = value_digest(request.model)[:8]
    owner = {"model": short_name(request.model), "format": request.format, "source": source}
    return Sender(owner, is_trial, lambda digest: digest in released_digests())
