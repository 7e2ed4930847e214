"""The few file operations that must behave alike in a local folder and on S3."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from upath import UPath

from quant_pipeline.errors import Refusal
from quant_pipeline.fs.home import home

Location: TypeAlias = Path | UPath

PARTIAL = ".partial"


@dataclass(frozen=True)
class FileState:
    size: int
    modified: float
    # The size with the mtime and ctime, or with the ETag. It shows a change without a read.
    stamp: str


def locate(text: str) -> Location:
    """Parse a path, a file:// URL or an s3:// URL that a user gave."""
    scheme, is_url, rest = text.strip().partition("://")
    if not is_url:
        return Path(text).expanduser().resolve()
    if scheme.lower() == "file":
        return Path(rest).resolve()
    parts = [part for part in rest.split("/") if part]
    if scheme.lower() != "s3" or not parts or ".." in parts or "@" in parts[0]:
        # The message doesn't quote the URL, which may contain a password.
        raise Refusal(f"This {scheme}:// URL can't be used.", "Give a folder or s3://BUCKET/PATH.")
    # s3fs's listing cache would hide what other workers write.
    return UPath("s3://" + "/".join(parts), use_listings_cache=False)


def cache_folder(name: str) -> Path:
    """Create and return a local folder for data that can be fetched or computed again."""
    folder = home() / "cache" / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def file_state(path: Location) -> FileState:
    if not isinstance(path, Path):
        return _object_state(path.fs.info(path.path))
    stat = path.stat()
    stamp = f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
    return FileState(stat.st_size, stat.st_mtime, stamp)


def _object_state(info: dict[str, Any]) -> FileState:
    stamp = f"{info['size']}:{info['ETag']}"
    return FileState(info["size"], info["LastModified"].timestamp(), stamp)


def list_files(folder: Location) -> dict[str, FileState]:
    """Return the state of every file below `folder`, by relative name. `folder` may be missing."""
    if not isinstance(folder, Path):
        prefix = folder.path.rstrip("/") + "/"
        return {
            name.removeprefix(prefix): _object_state(info)
            for name, info in sorted(folder.fs.find(prefix, detail=True).items())
            if name.startswith(prefix) and not name.endswith("/")
        }
    states = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):  # Another process removed it meanwhile.
                states[path.relative_to(folder).as_posix()] = file_state(path)
    return dict(sorted(states.items()))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` atomically if the block succeeds."""
    with _draft_of(path) as draft:
        yield draft
        draft.replace(path)


def is_draft(name: str) -> bool:
    """Return whether `name` is that of a temporary file from an interrupted `replacing`."""
    return bool(re.fullmatch(rf"(.*/)?\.[0-9a-f]{{32}}{re.escape(PARTIAL)}", name))


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Location, value: Any) -> None:
    """Write JSON atomically, so that readers see either the old content or the new."""
    if not isinstance(path, Path):
        path.fs.pipe_file(path.path, _encode(value))
        return
    with replacing(path) as draft:
        draft.write_bytes(_encode(value))


def write_note(path: Location, value: Any) -> None:
    """Write JSON that is optional, such as a cache entry, and ignore any failure to write it.

    A full disk or read-only credentials must not prevent reading from the store.
    """
    with suppress(OSError):
        write_json(path, value)


def create_json(path: Location, value: Any) -> bool:
    """Write JSON to `path` unless it exists. Of concurrent writers, exactly one gets True."""
    try:
        if isinstance(path, Path):
            with _draft_of(path) as draft:
                draft.write_bytes(_encode(value))
                flush(draft)
                path.hardlink_to(draft)
        else:
            path.fs.pipe_file(path.path, _encode(value), mode="create")
    except OSError:
        # s3fs reports a lost race as a plain OSError.
        if not path.exists():
            raise
        return False
    return True


def replace_object(path: Location, value: Any, expected: FileState | None) -> bool:
    """Write JSON to S3 if the object is still in the state `expected`, and return whether it was.

    An `expected` of None means that the object must not exist yet.
    """
    if expected is None:
        return create_json(path, value)
    remote = UPath(path)
    try:
        remote.fs.pipe_file(remote.path, _encode(value), IfMatch=expected.stamp.partition(":")[2])
    except OSError:
        if path.exists() and file_state(path).stamp == expected.stamp:
            raise
        return False
    return True


def _encode(value: Any) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"


def read_json(path: Location) -> Any:
    """Parse a JSON file. Return None if it is missing or is not valid JSON."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def flush(path: Path) -> None:
    """Sync a file to disk, so that it survives a power failure."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def download(source: Location, target: Path) -> None:
    remote = UPath(source)
    with replacing(target) as draft:
        remote.fs.get_file(remote.path, str(draft))


def upload(source: Path, target: Location) -> None:
    remote = UPath(target)
    remote.fs.put_file(str(source), remote.path)


def move(source: Location, target: Location) -> None:
    """Move a file within one disk or one bucket."""
    if isinstance(source, Path):
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(str(target))
    else:
        source.fs.cp_file(source.path, UPath(target).path)
        source.fs.rm_file(source.path)


def remove(path: Location) -> None:
    """Remove a file or a whole folder, if it is there."""
    with suppress(FileNotFoundError):
        if not isinstance(path, Path):
            path.fs.rm(path.path, recursive=True)
        elif path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def link_file(source: Path, target: Path) -> None:
    """Hard-link a file, or copy it where the file system can't."""
    with replacing(target) as draft:
        try:
            draft.hardlink_to(source.resolve())
        except OSError:
            shutil.copyfile(source, draft)
