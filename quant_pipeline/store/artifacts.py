"""Builds each artifact once, and verifies its checksums whenever it is opened.

    artifacts/STAGE/KEY/CONTENT/...      the files
    artifacts/STAGE/KEY/manifest.json    written last: without it there is no artifact
    artifacts/STAGE/KEY/used             when a run last needed it
    work/STAGE/KEY/                      a build under way, or one that crashed
    changed/                             files that someone changed, moved aside by a rebuild

Stages work on local folders, so a store on S3 has a local mirror with the same structure.
"""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.fs import files
from quant_pipeline.fs.digests import file_digest, recall_digest, remember_digest, value_digest
from quant_pipeline.fs.faults import explain_storage_faults
from quant_pipeline.fs.files import Location
from quant_pipeline.fs.home import home
from quant_pipeline.fs.ownership import remove_files
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.store.contents import USED, listing_name, make_room, remove_work, withdraw
from quant_pipeline.store.manifest import MANIFEST, Manifest, read_manifest
from quant_pipeline.store.work import do_work, finished_work

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Artifact:
    stage: str
    key: str
    outcome: Outcome
    reused: bool
    # How long the build took. For a reused artifact, this is the time of the original build.
    seconds: float
    folder: Path
    # The location to show to users: `folder`, or its s3:// URL.
    url: str
    # The SHA-256 of each file in the manifest. Someone may have added other files to the folder.
    files: dict[str, str]


class FailedArtifact(Refusal):
    def __init__(self, stage: str, outcome: Outcome) -> None:
        error = next(finding for finding in outcome.findings if finding.severity == "error")
        super().__init__(f"{stage} failed its checks: {error.message}", error.fix)
        self.outcome = outcome


class MissingArtifact(Unavailable):
    def __init__(self, stage: str, key: str) -> None:
        super().__init__(
            f"The store's {stage} {key} is missing or damaged.",
            "Run the whole chain, which rebuilds it.",
        )


class Store:
    def __init__(self, url: str | None = None) -> None:
        url = url or os.environ.get("QUANT_PIPELINE_STORE")
        self.root = files.locate(url) if url else home() / "store"
        self.url = str(self.root)
        if isinstance(self.root, Path):
            self.local = self.root
        else:
            self.local = files.cache_folder("stores") / value_digest(self.url)

    def build(
        self,
        stage: str,
        identity: dict[str, Any],
        make: Callable[[Path], Outcome],
        resume: bool = True,
        redo: Callable[[Outcome], bool] | None = None,
    ) -> Artifact:
        """Return the artifact whose cache key is made from `identity`, and build it if necessary.

        `make` writes the files into the folder that it is given. With `resume`, that folder still
        holds what a crashed attempt wrote. A stored artifact is rebuilt if it is damaged, or if
        `redo` returns true for its outcome.
        """
        key = value_digest([stage, identity])
        with explain_storage_faults(self.url), self.lock(stage, key):
            if manifest := self._verified(stage, key):
                if not (redo and redo(manifest.outcome)):
                    return self._artifact(stage, key, manifest, reused=True)
                withdraw(self._key_folder(stage, key))
            work, shared = self.local / "work" / stage / key, self.root / "work" / stage / key
            built = finished_work(work) or do_work(work, shared, identity, make, resume)
            manifest = self._commit(stage, key, built, work / "files")
            remove_work(work)
            remove_work(shared)
            return self._artifact(stage, key, manifest, reused=False)

    def open(self, stage: str, key: str) -> Artifact:
        """Return an earlier stage's artifact, or raise if it is missing, damaged or failed.

        Dagster's blocking checks don't apply across runs, so the stored outcome is checked here.
        """
        with explain_storage_faults(self.url), self.lock(stage, key):
            manifest = self._verified(stage, key)
            if manifest is None:
                raise MissingArtifact(stage, key)
            if not manifest.outcome.passed:
                raise FailedArtifact(stage, manifest.outcome)
            return self._artifact(stage, key, manifest, reused=True)

    def manifest(self, stage: str, key: str) -> Manifest | None:
        """Return an artifact's manifest, even if its checks failed, without verifying its files."""
        with explain_storage_faults(self.url):
            return read_manifest(self._key_folder(stage, key) / MANIFEST)

    def keys(self, stage: str) -> list[str]:
        with explain_storage_faults(self.url):
            paths = (self.root / "artifacts" / stage).glob(f"*/{MANIFEST}")
            return sorted(path.parent.name for path in paths)

    def outcome(self, stage: str, key: str) -> Outcome | None:
        manifest = self.manifest(stage, key)
        return manifest.outcome if manifest else None

    def url_of(self, stage: str, key: str) -> str | None:
        """Return the path or URL of the folder that holds an artifact's files."""
        manifest = self.manifest(stage, key)
        return str(self._folders(stage, key, manifest)[0]) if manifest else None

    def holds(self, stage: str, key: str) -> bool:
        """Return whether all of an artifact's files are present and undamaged.

        A local file is hashed unless its digest is cached. On S3, only the sizes are compared.
        """
        with explain_storage_faults(self.url):
            manifest = read_manifest(self._key_folder(stage, key) / MANIFEST)
            if manifest is None:
                return False
            stored, local = self._folders(stage, key, manifest)
            if isinstance(stored, Path):
                return _is_intact(stored, local, manifest)
            sizes = {name: state.size for name, state in files.list_files(stored).items()}
            return manifest.files.keys() <= sizes.keys() and manifest.sizes.items() <= sizes.items()

    def content(self, stage: str, key: str) -> str:
        """Return the digest of an artifact's files. A rebuild under the same key may change it."""
        if (url := self.url_of(stage, key)) is None:
            raise MissingArtifact(stage, key)
        return url.rpartition("/")[2]

    def lock(self, stage: str, key: str) -> FileLock:
        """Return an artifact's lock among this machine's processes. A crash releases it."""
        folder = self.local / "locks"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise Refusal(
                f"{self.local} can't hold a store: {error.strerror}.", "Choose another --store."
            ) from error
        return FileLock(folder / f"{stage}-{key}")

    def _key_folder(self, stage: str, key: str) -> Location:
        return self.root / "artifacts" / stage / key

    def _folders(self, stage: str, key: str, manifest: Manifest) -> tuple[Location, Path]:
        """Return the files' folder in the store, and the local folder that they are read from."""
        relative = f"artifacts/{stage}/{key}/{manifest.folder_name}"
        return self.root / relative, self.local / relative

    def _artifact(self, stage: str, key: str, manifest: Manifest, reused: bool) -> Artifact:
        stored, local = self._folders(stage, key, manifest)
        local.mkdir(parents=True, exist_ok=True)
        for place in {stored.parent, local.parent}:
            files.write_note(place / USED, time.time())
        outcome, seconds = manifest.outcome, manifest.seconds
        return Artifact(stage, key, outcome, reused, seconds, local, str(stored), manifest.files)

    def _verified(self, stage: str, key: str) -> Manifest | None:
        """Return the manifest of an intact artifact. Withdraw a damaged one, to be rebuilt."""
        path = self._key_folder(stage, key) / MANIFEST
        if not path.exists():
            return None
        manifest = read_manifest(path)
        if manifest and _is_intact(*self._folders(stage, key, manifest), manifest):
            return manifest
        logger.warning("%s is damaged, and has to be rebuilt.", path.parent)
        withdraw(path.parent)
        return None

    def _commit(self, stage: str, key: str, built: Manifest, built_folder: Path) -> Manifest:
        """Move built files into the store, write the manifest, and return the stored manifest.

        If another worker committed the same key first, its manifest wins and our files are removed.
        """
        stored, local = self._folders(stage, key, built)
        if not isinstance(stored, Path):
            for folder in (stored, local):
                files.write_json(folder.parent / listing_name(built), built.files)
        # A rebuild finds the damaged artifact's folder, which may hold files that aren't ours.
        is_new = not local.exists()
        for name, digest in built.files.items():
            if not make_room(self.root, stored / name, digest):
                continue
            if not isinstance(stored, Path):
                files.upload(built_folder / name, stored / name)
                remember_digest(stored / name, files.file_state(stored / name), digest)
            if not is_new:
                files.link_file(built_folder / name, local / name)
        if is_new:
            local.parent.mkdir(parents=True, exist_ok=True)
            built_folder.rename(local)
        try:
            files.create_json(self._key_folder(stage, key) / MANIFEST, built.as_json())
        except Exception:
            if is_new:
                local.rename(built_folder)  # The next run can commit it without a rebuild.
            raise
        winner = self._verified(stage, key)
        if winner is None:
            raise MissingArtifact(stage, key)
        if winner.folder_name != built.folder_name:
            for folder in {stored, local}:
                remove_files(folder, built.files)
        return winner


def _is_intact(stored: Location, local: Path, manifest: Manifest) -> bool:
    """Return whether every file matches its checksum, after updating the local mirror from S3."""
    states = files.list_files(stored)
    if not manifest.files.keys() <= states.keys():
        return False
    for name, digest in manifest.files.items():
        source, copy = stored / name, local / name
        if not isinstance(source, Path):
            unchanged = recall_digest(source, states[name]) == digest
            if not (unchanged and copy.exists() and file_digest(copy) == digest):
                files.write_note(local.parent / listing_name(manifest), manifest.files)
                files.download(source, copy)
                remember_digest(source, states[name], file_digest(copy))
        if file_digest(copy) != digest:
            return False
    return True
