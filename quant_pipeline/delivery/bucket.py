"""A release on S3. S3 can't swap a folder, so each release has its own, and one file names it.

PREFIX/release-ID/...  the files
PREFIX/current.json    the record, written last
"""

import re
from contextlib import suppress
from typing import Any

from quant_pipeline.delivery.record import (
    Sender,
    changed,
    has_digests,
    new_record,
    refuse_other_files,
    refuse_other_release,
)
from quant_pipeline.errors import Unavailable
from quant_pipeline.fs import files
from quant_pipeline.fs.digests import file_digest, remember_digest
from quant_pipeline.fs.faults import explain_storage_faults
from quant_pipeline.fs.files import Location
from quant_pipeline.fs.ownership import is_unchanged
from quant_pipeline.progress import track
from quant_pipeline.store.artifacts import Artifact

CURRENT, PROBE = "current.json", ".quant-pipeline-probe"
RELEASE = r"release-[0-9a-f]{8}/"
OURS = re.compile(rf"{RELEASE}.+|{re.escape(CURRENT)}|{re.escape(PROBE)}")


def check_prefix(url: str, sender: Sender) -> None:
    """Only writing tells whether we may."""
    prefix = files.locate(url)
    with explain_storage_faults(url):
        _refuse_unless_ours(prefix, sender)
        files.write_json(prefix / PROBE, {})
        # Credentials that can't delete are enough to release.
        with suppress(PermissionError):
            files.remove(prefix / PROBE)


def upload_release(release: Artifact, url: str, sender: Sender, layouts: list[str]) -> str:
    """Returns the release's own URL. No object but the record is ever overwritten or removed."""
    prefix = files.locate(url)
    place = prefix / f"release-{release.folder.name}"  # The store names a folder by its content.
    checkpoints = {layout: f"{place}/{layout}" for layout in layouts}
    record = new_record(sender, release.files, checkpoints=checkpoints)
    with explain_storage_faults(url):
        held, state = _refuse_unless_ours(prefix, sender)
        verified_at = state.modified if state and held == record else 0
        for name in track(_missing(place, release, verified_at), "Uploading", unit="files"):
            files.upload(release.folder / name, place / name)
            # S3 compares what it receives with the checksum that the client sends.
            uploaded = files.file_state(place / name)
            remember_digest(place / name, uploaded, file_digest(release.folder / name))
        if lost := _missing(place, release, verified_at):
            raise Unavailable(f"{place}/{lost[0]} was removed during the upload.", "Run it again.")
        while held != record and not files.replace_object(prefix / CURRENT, record, state):
            # Another run wrote its record meanwhile, and this one may have no right to replace it.
            held, state = _refuse_unless_ours(prefix, sender)
    return str(place)


def _missing(place: Location, release: Artifact, verified_at: float) -> list[str]:
    """The files that have yet to be uploaded. Those that are there must be the release's own."""

    def unchanged(name: str) -> bool:
        return is_unchanged(place / name, release.files[name], verified_at)

    there = files.list_files(place)
    refuse_other_files(place, there, release.files, unchanged)
    return [name for name in release.files if name not in there]


def _refuse_unless_ours(prefix: Location, sender: Sender) -> tuple[Any, files.FileState | None]:
    """Returns the current record and its state, if there is one."""
    states = files.list_files(prefix)
    refuse_other_files(prefix, states, filter(OURS.fullmatch, states), lambda _: True)
    if CURRENT not in states:
        return None, None
    record, written_at = files.read_json(prefix / CURRENT), states[CURRENT].modified
    refuse_other_release(prefix, CURRENT, record, sender)
    if not (folders := re.findall(RELEASE, str(record["checkpoints"]))):
        raise changed(prefix, CURRENT)
    place = prefix / folders[-1].rstrip("/")
    there = files.list_files(place)

    def unchanged(name: str) -> bool:
        if has_digests(record):
            return is_unchanged(place / name, record["files"][name], written_at)
        # Version 0.1.0 recorded no files, but it wrote its record after all of them.
        return there[name].modified < written_at or sender.has_released(file_digest(place / name))

    refuse_other_files(place, there, record.get("files", there), unchanged)
    return record, states[CURRENT]
