"""`--output`: a copy of a release that is the user's to change."""

import shutil
from pathlib import Path

from quant_pipeline.errors import Refusal
from quant_pipeline.fs import files
from quant_pipeline.fs.faults import explain_storage_faults

# Lists what we copied, so that a later copy replaces nothing else.
RECORD = ".quant-pipeline.json"


def refuse_foreign_files(target: Path) -> None:
    existing = next(path for path in (target, *target.parents) if path.exists())
    if not existing.is_dir():
        raise Refusal(f"{existing} is a file, not a folder.", "Choose another --output.")
    ours = {RECORD, *(files.read_json(target / RECORD) or [])}
    if foreign := sorted(files.list_files(target).keys() - ours):
        raise Refusal(
            f"{target} holds {foreign[0]}, which no earlier --output put there.",
            "Choose another --output, or move the file.",
        )


def copy_release(folder: Path, target: Path) -> None:
    """Make `target` hold exactly the release's files. A stale shard would break the checkpoint."""
    refuse_foreign_files(target)
    wanted = _sizes_and_times(folder)
    if _sizes_and_times(target) == wanted:
        return
    draft = target.with_name(f".{target.name}{files.PARTIAL}")
    with explain_storage_faults(target):
        files.remove(draft)
        shutil.copytree(folder, draft)
        files.write_json(draft / RECORD, list(wanted))
        files.remove(target)
        draft.rename(target)


def _sizes_and_times(folder: Path) -> dict[str, tuple[int, float]]:
    states = files.list_files(folder)
    return {name: (state.size, state.modified) for name, state in states.items() if name != RECORD}
