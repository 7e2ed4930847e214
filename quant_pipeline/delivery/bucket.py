"""A release on S3. S3 can't swap a folder, so each release has its own, and one file names it.

PREFIX/RELEASE/...     the files
PREFIX/current.json    written last
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from quant_pipeline.delivery.folder import ANOTHER
from quant_pipeline.delivery.owner import refuse_other_release
from quant_pipeline.errors import Refusal
from quant_pipeline.fs import files
from quant_pipeline.fs.faults import explain_storage_faults
from quant_pipeline.progress import track

CURRENT, PROBE = "current.json", ".quant-pipeline-probe"
OURS = re.compile(rf"release-[0-9a-f]{{8}}/.+|{re.escape(CURRENT)}|{re.escape(PROBE)}")


def check_prefix(url: str, owner: dict[str, str]) -> None:
    """Only writing tells whether we may."""
    prefix = files.locate(url)
    with explain_storage_faults(url):
        _refuse_anothers(prefix, owner)
        files.write_json(prefix / PROBE, {})
        # Credentials that can't delete are enough to release.
        with suppress(PermissionError):
            files.remove(prefix / PROBE)


def upload_release(folder: Path, url: str, owner: dict[str, str], layouts: list[str]) -> str:
    """Returns the release's own URL. An object appears whole, so one that is there is skipped."""
    prefix = files.locate(url)
    place = prefix / f"release-{folder.name}"  # The store names a folder by its content.
    with explain_storage_faults(url):
        _refuse_anothers(prefix, owner)
        there = {name: state.size for name, state in files.list_files(place).items()}
        missing = [n for n, state in files.list_files(folder).items() if there.get(n) != state.size]
        for name in track(missing, "Uploading", unit="files"):
            files.upload(folder / name, place / name)
        checkpoints = {layout: f"{place}/{layout}" for layout in layouts}
        files.write_json(prefix / CURRENT, {**owner, "checkpoints": checkpoints})
    return str(place)


def _refuse_anothers(prefix: files.Location, owner: dict[str, str]) -> None:
    names = files.list_files(prefix)
    if foreign := next((name for name in names if not OURS.fullmatch(name)), None):
        raise Refusal(f"{prefix} holds {foreign}, which no earlier --output put there.", ANOTHER)
    current: Any = files.read_json(prefix / CURRENT) if CURRENT in names else owner
    refuse_other_release(str(prefix), current, owner)
