"""Builds an artifact in a work folder that survives a crash, before the store commits it.

For a store on S3, snapshots of the folder are uploaded so that another machine can resume the
build. Files are stored under their digests, and `snapshot.json` names a consistent set of them, so
two workers on one artifact never mix their layers.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

from quant_pipeline.fs import files
from quant_pipeline.fs.digests import file_digest, folder_digests, keeping_digest, link_with_digest
from quant_pipeline.fs.files import Location
from quant_pipeline.process.periodic import repeating
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.store.contents import remove_work
from quant_pipeline.store.manifest import MANIFEST, Manifest, read_manifest, stays_inside

SNAPSHOT = "snapshot.json"
SNAPSHOT_INTERVAL_SECONDS = 30.0


def do_work(
    work: Path,
    shared: Location,
    identity: dict[str, Any],
    make: Callable[[Path], Outcome],
    resume: bool,
) -> Manifest:
    """Build an artifact in `work`/files, and return its manifest.

    `shared` is the matching work folder in the store. It differs from `work` for a store on S3.
    """
    if not resume or (work / MANIFEST).exists():
        remove_work(work)
    folder = work / "files"
    folder.mkdir(parents=True, exist_ok=True)
    started = time.monotonic()
    with _shared_progress(folder, shared) if resume and shared != work else nullcontext():
        outcome = make(folder)
    for leftover in list(folder.rglob(f"*{files.PARTIAL}")):
        files.remove(leftover)
    digests = folder_digests(folder)
    for name in digests:
        files.flush(folder / name)
    sizes = {name: (folder / name).stat().st_size for name in digests}
    seconds = time.monotonic() - started
    manifest = Manifest(identity, digests, outcome, seconds, sizes, version("quant-pipeline"))
    files.write_json(work / MANIFEST, manifest.as_json())
    return manifest


def finished_work(work: Path) -> Manifest | None:
    """Return the manifest of a build that finished but was not committed, as when S3 went down."""
    manifest = read_manifest(work / MANIFEST)
    folder = work / "files"
    return (
        manifest
        if manifest and folder.is_dir() and folder_digests(folder) == manifest.files
        else None
    )


@contextmanager
def _shared_progress(folder: Path, shared: Location) -> Iterator[None]:
    """Restore an empty `folder` from the snapshot in `shared`, and upload new snapshots."""
    if not files.list_files(folder):
        _restore_snapshot(folder, shared)
    saved: dict[str, str] = {}
    frozen = folder.with_name("frozen")

    def save() -> None:
        nonlocal saved
        saved = _save_snapshot(folder, shared, saved)

    with repeating(save, SNAPSHOT_INTERVAL_SECONDS, "Copying progress to S3"):
        yield
    for name in _finished_files(folder).keys() & _finished_files(frozen).keys():
        with keeping_digest(folder / name):
            files.remove(frozen / name)


def _restore_snapshot(folder: Path, shared: Location) -> None:
    """Download the snapshot into `folder`, unless any of its files is missing or damaged."""
    snapshot = files.read_json(shared / SNAPSHOT) or {}
    incoming = folder.with_name("incoming")
    files.remove(incoming)
    for name, digest in snapshot.items():
        if not stays_inside(name) or not (shared / digest).exists():
            return
        files.download(shared / digest, incoming / name)
        if file_digest(incoming / name) != digest:
            return
    if snapshot:
        files.remove(folder)
        incoming.rename(folder)


def _save_snapshot(folder: Path, shared: Location, saved: dict[str, str]) -> dict[str, str]:
    """Upload a snapshot of `folder` and return it. Return `saved` if files changed meanwhile."""
    # Upload from hard links, which keep their content when the stage replaces the originals.
    frozen = folder.with_name("frozen")
    before = _finished_files(folder)
    for name, _ in before.items() - _finished_files(frozen).items():
        link_with_digest(folder / name, frozen / name)
    if _finished_files(folder) != before:
        return saved
    snapshot = {name: file_digest(frozen / name) for name in before}
    for name, digest in snapshot.items():
        if digest not in saved.values():
            files.upload(frozen / name, shared / digest)
    if snapshot != saved:
        files.write_json(shared / SNAPSHOT, snapshot)
    for digest in set(saved.values()) - set(snapshot.values()):
        files.remove(shared / digest)
    return snapshot


def _finished_files(folder: Path) -> dict[str, tuple[int, float]]:
    states = files.list_files(folder).items()
    return {name: (s.size, s.modified) for name, s in states if not name.endswith(files.PARTIAL)}
