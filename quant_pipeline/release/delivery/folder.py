"""Delivers a release to a local folder. The copy is verified beside it, and then swapped in."""

import logging
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.fs import files
from quant_pipeline.fs.background import Background
from quant_pipeline.fs.digests import file_digest, folder_digests, forget_digest, value_digest
from quant_pipeline.fs.faults import explain_storage_faults
from quant_pipeline.fs.ownership import is_litter, is_unchanged, remove_files
from quant_pipeline.fs.swap import exclusive, swap_in, undo_half_swap
from quant_pipeline.release.delivery.record import (
    ANOTHER,
    RECORD,
    Record,
    Sender,
    Served,
    has_digests,
    is_intact,
    new_record,
    refuse_other_files,
    refuse_other_release,
    served_files,
)
from quant_pipeline.store.artifacts import Artifact

logger = logging.getLogger(__name__)


def check_folder(output: Path, sender: Sender) -> Path:
    """Check that a release can be copied to `output`, and return that path with links resolved."""
    with _writing(output):
        target = output.expanduser().resolve()
        existing = _refuse_unless_folder(target)
        # A probe reveals missing permissions, read-only disks and names that are too long.
        parent = target.parent if existing == target else existing
        with tempfile.TemporaryDirectory(dir=parent) as probe:
            Path(probe, target.relative_to(parent)).mkdir(parents=True)
        if target.parent.exists():
            with _locked(target, sender):
                _refuse_unless_ours(target, sender)
    return target


@contextmanager
def _writing(output: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # A loop of links is a RuntimeError.
        reason = getattr(error, "strerror", None) or error
        raise Refusal(f"{output} can't be written: {reason}.", ANOTHER) from error


def _refuse_unless_folder(target: Path) -> Path:
    """Refuse a path that can't become a copy's folder. Return its nearest part that exists."""
    existing = next(path for path in (target, *target.parents) if path.exists())
    if not existing.is_dir():
        raise Refusal(f"{existing} is a file, not a folder.", ANOTHER)
    if target.is_mount():
        raise Refusal(f"{target} is a mount point, which a copy can't replace.", ANOTHER)
    return existing


def files_in_folder(output: Path, sender: Sender) -> Served:
    """Return the released files that `output` holds, or refuse as a delivery would."""
    with _writing(output):
        target = output.expanduser().resolve()
        _refuse_unless_folder(target)
        record = _refuse_unless_ours(target, sender)
        return served_files(record, _entries(target))


def copy_release(release: Artifact, output: Path, sender: Sender) -> Path:
    """Make `output` hold exactly the release's files, since a stale shard would break it."""
    target, record = check_folder(output, sender), new_record(sender, release.files)
    target.parent.mkdir(parents=True, exist_ok=True)
    with explain_storage_faults(target), _locked(target, sender) as (draft, aside):
        current_record = _refuse_unless_ours(target, sender)
        if current_record == record and all((target / name).exists() for name in release.files):
            return target
        # Write the record first, so that an interrupted draft can be recognized as ours.
        files.write_json(draft / RECORD, record)
        files.flush(draft / RECORD)
        with Background() as hasher:
            for name in release.files:
                with files.replacing(draft / name) as copy:
                    shutil.copyfile(release.folder / name, copy)
                    files.flush(copy)
                # Hash each copy while it is in the page cache. `_verify` recalls the digest.
                hasher.submit(partial(file_digest, draft / name))
        _verify(draft, release)
        # Copying takes minutes, in which someone may have saved a file.
        _refuse_unless_ours(target, sender)
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        swap_in(draft, target, aside)
    return target


def _verify(draft: Path, release: Artifact) -> None:
    copied = folder_digests(draft)
    if corrupt := [name for name, digest in release.files.items() if copied.get(name) != digest]:
        remove_files(draft, corrupt)
        for name in corrupt:  # Make the next run hash the stored file, and rebuild it if damaged.
            forget_digest(release.folder / name)
        raise Unavailable(
            f"The copy of {corrupt[0]} differs from the release, so the output was left as it was.",
            f"Run it again. If this recurs, check the disk that holds {draft.parent}.",
        )


@contextmanager
def _locked(target: Path, sender: Sender) -> Iterator[tuple[Path, Path]]:
    """Lock `target`, and yield the temporary paths for the new copy and the replaced one.

    Both paths are cleaned up on exit, and also on entry in case an earlier run was killed.
    """
    stem = f".quant-pipeline-{value_digest(target.name)[:8]}"
    lock, draft, aside = (target.with_name(f"{stem}.{end}") for end in ("lock", "new", "old"))

    def clean_up() -> None:
        undo_half_swap(target, aside)
        for leftover in filter(Path.exists, (draft, aside)):
            _discard(leftover, target, sender)

    with exclusive(lock):
        clean_up()
        try:
            yield draft, aside
        finally:
            clean_up()


def _discard(copy: Path, target: Path, sender: Sender) -> None:
    """Remove a draft or a replaced copy, but keep any file that someone added or changed."""
    record = _read_record(copy)
    written = record["files"] if is_intact(record) else []
    names = _entries(copy)
    for name in filter(is_litter, names):
        if (target / name).parent.is_dir() and not (target / name).exists():
            (copy / name).rename(target / name)
    ours = [n for n in names if n in written and _is_unchanged(copy, record, sender, n)]
    remove_files(copy, [*ours, *filter(files.is_draft, files.list_files(copy)), RECORD])
    if not copy.exists():
        return
    if all(path.is_dir() and not path.is_symlink() for path in copy.rglob("*")):
        files.remove(copy)
    else:
        kept = copy.rename(target.with_name(f"{target.name}.kept-{uuid.uuid4().hex[:8]}"))
        logger.warning("Files that were added to %s or changed there are now in %s.", target, kept)


def _refuse_unless_ours(target: Path, sender: Sender) -> Record:
    """Refuse a folder that this run may not replace, and otherwise return its record."""
    record: Record = {"files": {}}
    if (target / RECORD).exists():
        record = _read_record(target)
        refuse_other_release(target, RECORD, record, sender)
    # A folder from which files have been deleted is still ours, even if it is empty.
    folders = {parent.as_posix() for name in record["files"] for parent in Path(name).parents}
    found = [
        name
        for name in _entries(target)
        if not (name in folders and _is_real_folder(target / name))
    ]
    unchanged = partial(_is_unchanged, target, record, sender)
    refuse_other_files(target, found, record["files"], unchanged)
    return record


def _entries(folder: Path) -> list[str]:
    """List the files, links and empty folders below `folder`, except for the record."""
    leaves = (
        path for path in folder.rglob("*") if not (_is_real_folder(path) and any(path.iterdir()))
    )
    return [name for path in leaves if (name := path.relative_to(folder).as_posix()) != RECORD]


def _is_real_folder(folder: Path) -> bool:
    return folder.is_dir() and not folder.is_symlink()


def _read_record(folder: Path) -> Any:
    record = files.read_json(folder / RECORD)
    if not isinstance(record, list):
        return record
    # Version 0.1.0 recorded only the files' names, but its recipe names the model and the format.
    for file in folder.glob("*/recipe.yaml"):
        with suppress(yaml.YAMLError, KeyError, TypeError):
            recipe = yaml.safe_load(file.read_bytes())
            return {"model": recipe["model"], "format": recipe["format"], "files": record}
    return {"files": record}


def _is_unchanged(folder: Path, record: Record, sender: Sender, name: str) -> bool:
    path = folder / name
    if has_digests(record):
        return is_unchanged(path, record["files"][name])
    if path.is_symlink() or not path.is_file():
        return False
    # Version 0.1.0 copied each file with its earlier modification time, and then wrote the record.
    # Any later write moves the file's change time, which can't be set back.
    file, written = path.stat(), (folder / RECORD).stat()
    is_untouched = file.st_mtime_ns < file.st_ctime_ns <= written.st_mtime_ns
    return is_untouched or sender.has_released(file_digest(path))
