"""SHA-256 of values and files. A large file is read again only when it has been touched."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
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
    """A short name for a JSON value, whatever the order of its keys."""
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


def link_with_digest(source: Path, target: Path) -> None:
    """`link_file`. A new link changes a file's stamp, which would have it hashed again."""
    known = recall_digest(source, file_state(source))
    link_file(source, target)
    if known:
        remember_digest(target, file_state(target), known)


def link_files(source: Path, target: Path, names: Iterable[str]) -> None:
    """Give `target` these files of `source` at no cost in disk. Never write to them in place."""
    for name in names:
        link_with_digest(source / name, target / name)


def folder_digests(folder: Location) -> dict[str, str]:
    """By relative name. hashlib lets go of the interpreter, so threads hash side by side."""
    names = list(list_files(folder))
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        return dict(zip(names, pool.map(file_digest, (folder / n for n in names)), strict=True))


def recall_digest(path: Location, state: FileState) -> str | None:
    note = read_json(_note_for(path))
    return note["sha256"] if note and note["stamp"] == state.stamp else None


def remember_digest(path: Location, state: FileState, digest: str) -> None:
    write_note(_note_for(path), {"stamp": state.stamp, "sha256": digest})


def forget_digest(path: Location) -> None:
    _note_for(path).unlink(missing_ok=True)


def _note_for(path: Location) -> Path:
    if not isinstance(path, Path):
        return cache_folder("digests") / value_digest(str(path))
    # By inode, so that hard links and moved folders share what is known.
    stat = path.stat()
    return cache_folder("digests") / f"{stat.st_dev}-{stat.st_ino}"


def _hash(path: Location) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()
