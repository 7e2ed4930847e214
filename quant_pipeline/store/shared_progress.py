"""Copies unfinished work to S3, so that another machine can go on with it after a crash.

Files are stored under their digests, and `snapshot.json` names a consistent set of them. Two
workers on one artifact therefore never mix their layers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quant_pipeline.fs import files
from quant_pipeline.fs.digests import file_digest
from quant_pipeline.fs.files import Location
from quant_pipeline.process.periodic import repeating
from quant_pipeline.store.manifest import stays_inside

SNAPSHOT = "snapshot.json"
INTERVAL_SECONDS = 30.0


@contextmanager
def shared_progress(folder: Path, shared: Location) -> Iterator[None]:
    """Restore an empty `folder` from the snapshot in `shared`, and upload new snapshots."""
    if not files.list_files(folder):
        _restore_snapshot(folder, shared)
    saved: dict[str, str] = {}

    def save() -> None:
        nonlocal saved
        saved = _save_snapshot(folder, shared, saved)

    with repeating(save, INTERVAL_SECONDS, "Copying progress to S3"):
        yield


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
        files.link_file(folder / name, frozen / name)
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
