"""An artifact before it is committed: a working folder that outlasts a crash."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

from quant_pipeline.findings import Outcome
from quant_pipeline.fs import files
from quant_pipeline.fs.digests import folder_digests
from quant_pipeline.fs.files import Location
from quant_pipeline.store.contents import remove_work
from quant_pipeline.store.manifest import MANIFEST, Manifest, read_manifest
from quant_pipeline.store.shared_progress import shared_progress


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
    with shared_progress(folder, shared) if resume and shared != work else nullcontext():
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
