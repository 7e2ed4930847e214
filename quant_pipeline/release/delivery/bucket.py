"""Delivers a release to S3.

S3 can't replace a folder atomically, so each release has a folder, and one file names the current.

PREFIX/release-ID/...  the files
PREFIX/current.json    the record, written last
"""

import re
from contextlib import suppress
from typing import Any

from quant_pipeline.errors import Unavailable
from quant_pipeline.fs import files
from quant_pipeline.fs.digests import file_digest, remember_digest
from quant_pipeline.fs.faults import explain_storage_faults
from quant_pipeline.fs.files import Location
from quant_pipeline.fs.ownership import is_unchanged
from quant_pipeline.process.progress import track
from quant_pipeline.release.delivery.record import (
    Record,
    Sender,
    Served,
    changed,
    has_digests,
    new_record,
    refuse_other_files,
    refuse_other_release,
    served_files,
)
from quant_pipeline.store.artifacts import Artifact

CURRENT, PROBE = "current.json", ".quant-pipeline-probe"
RELEASE = r"release-[0-9a-f]{8}/"
OUR_OBJECTS = re.compile(rf"{RELEASE}.+|{re.escape(CURRENT)}|{re.escape(PROBE)}")


def check_prefix(url: str, sender: Sender) -> None:
    """Check that this run may deliver to the prefix, and test write access with a probe object."""
    prefix = files.locate(url)
    with explain_storage_faults(url):
        _refuse_unless_ours(prefix, sender)
        files.write_json(prefix / PROBE, {})
        # Delivery needs no permission to delete, so the probe may have to stay.
        with suppress(PermissionError):
            files.remove(prefix / PROBE)


def files_under_prefix(url: str, sender: Sender) -> Served:
    """Return the released files that `current.json` points to, or refuse as a delivery would."""
    prefix = files.locate(url)
    with explain_storage_faults(url):
        record, _ = _refuse_unless_ours(prefix, sender)
        return served_files(record, files.list_files(_folder_of(prefix, record))) if record else {}


def upload_release(release: Artifact, url: str, sender: Sender, layouts: list[str]) -> str:
    """Upload a release and return its URL. Only `current.json` is ever overwritten."""
    prefix = files.locate(url)
    place = prefix / f"release-{release.folder.name}"  # The store names a folder by its content.
    checkpoints = {layout: f"{place}/{layout}" for layout in layouts}
    record = new_record(sender, release.files, checkpoints=checkpoints)
    with explain_storage_faults(url):
        current_record, state = _refuse_unless_ours(prefix, sender)
        verified_at = state.modified if state and current_record == record else 0
        for name in track(_missing_files(place, release, verified_at), "Uploading", unit="files"):
            files.upload(release.folder / name, place / name)
            # S3 compares what it receives with the checksum that the client sends.
            uploaded = files.file_state(place / name)
            remember_digest(place / name, uploaded, file_digest(release.folder / name))
        if lost := _missing_files(place, release, verified_at):
            raise Unavailable(f"{place}/{lost[0]} was removed during the upload.", "Run it again.")
        while current_record != record and not files.replace_object(
            prefix / CURRENT, record, state
        ):
            # Another run wrote its record meanwhile, so check again that ours may replace it.
            current_record, state = _refuse_unless_ours(prefix, sender)
    return str(place)


def _missing_files(place: Location, release: Artifact, verified_at: float) -> list[str]:
    """List the files that are not uploaded yet. Refuse if `place` holds any that differ."""

    def unchanged(name: str) -> bool:
        return is_unchanged(place / name, release.files[name], verified_at)

    uploaded_files = files.list_files(place)
    refuse_other_files(place, uploaded_files, release.files, unchanged)
    return [name for name in release.files if name not in uploaded_files]


def _refuse_unless_ours(prefix: Location, sender: Sender) -> tuple[Any, files.FileState | None]:
    """Refuse a prefix that this run may not replace. Return its record and that object's state."""
    states = files.list_files(prefix)
    refuse_other_files(prefix, states, filter(OUR_OBJECTS.fullmatch, states), lambda _: True)
    if CURRENT not in states:
        return None, None
    record, written_at = files.read_json(prefix / CURRENT), states[CURRENT].modified
    refuse_other_release(prefix, CURRENT, record, sender)
    place = _folder_of(prefix, record)
    uploaded_files = files.list_files(place)

    def unchanged(name: str) -> bool:
        if has_digests(record):
            return is_unchanged(place / name, record["files"][name], written_at)
        # Version 0.1.0 recorded no files, but it wrote its record after all of them.
        return uploaded_files[name].modified < written_at or sender.has_released(
            file_digest(place / name)
        )

    refuse_other_files(place, uploaded_files, record.get("files", uploaded_files), unchanged)
    return record, states[CURRENT]


def _folder_of(prefix: Location, record: Record) -> Location:
    if not (folders := re.findall(RELEASE, str(record["checkpoints"]))):
        raise changed(prefix, CURRENT)
    return prefix / folders[-1].rstrip("/")
