"""SHA-256 digests of values and files. A large file's digest is cached until the file changes."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quant_pipeline.fs.files import (
    FileState,
    Location,
    cache_folder,
    file_state,
    link_file,
    list_files,
    read_json,
    write_note,
)

# Below this size, hashing a local file is as quick as looking its digest up.
ALWAYS_HASHED_BYTES = 1 << 20
HASHING_THREADS = 8


def value_digest(value: Any) -> str:
    """Return a short digest of a JSON value, which does not depend on the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def file_digest(path: Location) -> str:
    state = file_state(path)
    if isinstance(path, Path) and state.size < ALWAYS_HASHED_BYTES:
        return _hash(path)
    digest = recall_digest(path, state)
    if digest is None:
        digest = _hash(path)
        remember_digest(path, state, digest)
    return digest


def remember_written(path: Path, digest: str) -> None:
    """Cache the digest of the bytes that were just written to a file, so that it isn't read."""
    if (state := file_state(path)).size >= ALWAYS_HASHED_BYTES:
        remember_digest(path, state, digest)


@contextmanager
def keeping_digest(path: Path, new_path: Path | None = None) -> Iterator[None]:
    """Keep a file's cached digest while the block links it, renames it or changes its mode.

    Each of those changes the file's ctime, which would otherwise invalidate the cache entry.
    """
    digest = recall_digest(path, file_state(path))
    yield
    if digest:
        remember_written(new_path or path, digest)


def link_with_digest(source: Path, target: Path) -> None:
    with keeping_digest(source, target):
        link_file(source, target)


def link_files(source: Path, target: Path, names: Iterable[str]) -> None:
    """Hard-link the named files of `source` into `target`. Never modify such a file in place."""
    for name in names:
        link_with_digest(source / name, target / name)


def folder_digests(folder: Location) -> dict[str, str]:
    """Return each file's digest by relative name. hashlib releases the GIL, so threads help."""
    names = list(list_files(folder))
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        return dict(zip(names, pool.map(file_digest, (folder / n for n in names)), strict=True))


def recall_digest(path: Location, state: FileState) -> str | None:
    """Return the cached digest of a file, or None if the file has changed since it was cached."""
    entry = read_json(_cache_entry(path))
    return entry["sha256"] if entry and entry["stamp"] == state.stamp else None


def remember_digest(path: Location, state: FileState, digest: str) -> None:
    write_note(_cache_entry(path), {"stamp": state.stamp, "sha256": digest})


def forget_digest(path: Location) -> None:
    _cache_entry(path).unlink(missing_ok=True)


def _cache_entry(path: Location) -> Path:
    if not isinstance(path, Path):
        return cache_folder("digests") / value_digest(str(path))
    # Local entries are named by inode, so that hard links and moved files share one entry.
    stat = path.stat()
    return cache_folder("digests") / f"{stat.st_dev}-{stat.st_ino}"


def _hash(path: Location) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()
