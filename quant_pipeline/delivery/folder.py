"""A copy of a release in a local folder, which is the user's to change."""

import shutil
import stat
import tempfile
from pathlib import Path

from quant_pipeline.errors import Refusal
from quant_pipeline.fs import files
from quant_pipeline.fs.faults import explain_storage_faults

# Lists what we copied, so that a later copy replaces nothing else.
RECORD = ".quant-pipeline.json"
ANOTHER = "Choose another --output."


def output_folder(output: Path) -> Path:
    """Where the copy will go, links followed. Refuses now whatever would fail after the work."""
    try:
        target = output.expanduser().resolve()
        existing = next(path for path in (target, *target.parents) if path.exists())
        if not existing.is_dir():
            raise Refusal(f"{existing} is a file, not a folder.", ANOTHER)
        if target.is_mount():
            raise Refusal(f"{target} is a mount point, which a copy can't replace.", ANOTHER)
        # Only trying tells of permissions, read-only disks and names that are too long.
        parent = target.parent if existing == target else existing
        with tempfile.TemporaryDirectory(dir=parent) as trial:
            Path(trial, target.relative_to(parent)).mkdir(parents=True)
        _refuse_foreign_files(target)
    except (OSError, RuntimeError) as error:  # A loop of links is a RuntimeError.
        reason = getattr(error, "strerror", None) or error
        raise Refusal(f"{output} can't be written: {reason}.", ANOTHER) from error
    return target


def _refuse_foreign_files(target: Path) -> None:
    recorded = map(Path, [RECORD, *(files.read_json(target / RECORD) or [])])
    ours = {target / path for name in recorded for path in (name, *name.parents)}
    for path in sorted(target.rglob("*")):
        if path.is_symlink() or path not in ours:
            raise Refusal(
                f"{target} holds {path.relative_to(target)}, which no earlier --output put there.",
                "Choose another --output, or move it.",
            )


def copy_release(folder: Path, target: Path) -> None:
    """Make `target` hold exactly the release's files. A stale shard would break the checkpoint."""
    _refuse_foreign_files(target)
    wanted = _sizes_and_times(folder)
    if _sizes_and_times(target) == wanted:
        return
    draft = target.with_name(f".{target.name}{files.PARTIAL}")
    with explain_storage_faults(target):
        files.remove(draft)
        try:
            shutil.copytree(folder, draft, copy_function=_copy_writable)
            files.write_json(draft / RECORD, list(wanted))
            files.remove(target)
            draft.rename(target)
        finally:
            files.remove(draft)


def _copy_writable(source: str, target: str) -> None:
    shutil.copy2(source, target)
    Path(target).chmod(Path(target).stat().st_mode | stat.S_IWUSR)


def _sizes_and_times(folder: Path) -> dict[str, tuple[int, float]]:
    states = files.list_files(folder)
    return {name: (state.size, state.modified) for name, state in states.items() if name != RECORD}
