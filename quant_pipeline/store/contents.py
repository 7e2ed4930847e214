"""Distinguishes the files that quant-pipeline wrote in a store from files added or changed by hand.

An artifact's files are listed in its manifest. While it has no manifest, as during an upload or
after damage was found, they are listed in `CONTENT.json` beside the folder `CONTENT`.
"""

import logging
import re
import uuid
from pathlib import Path

from quant_pipeline.fs import files
from quant_pipeline.fs.digests import file_digest
from quant_pipeline.fs.files import Location
from quant_pipeline.fs.ownership import is_litter, is_unchanged, remove_files
from quant_pipeline.store.manifest import MANIFEST, Manifest, content_name, read_manifest

logger = logging.getLogger(__name__)

USED = "used"
STAGE_AND_KEY = r"\w+/[0-9a-f]{24}"
# Everything in these subfolders of a work folder counts as ours, since only a build writes there.
SCRATCH = ("files", "frozen", "incoming")
# A work folder also holds the manifest and, on S3, a snapshot with its files named by digest.
WORK_FILE = rf"({'|'.join(SCRATCH)})/.+|manifest\.json|snapshot\.json|[0-9a-f]{{64}}"
STORE_FILE_PATTERNS = {
    "published": r"[\w-]*-[0-9a-f]{8}/\w+/\d{6}\.json",
    "locks": r"\w+-[0-9a-f]{24}",
    "artifacts": rf"{STAGE_AND_KEY}/(manifest|[0-9a-f]{{8}})\.json",
    "work": rf"{STAGE_AND_KEY}/({WORK_FILE})",
}


def holds_only_other_files(root: Location) -> bool:
    """Return whether `root` has files but no sign of being a store."""
    for area, pattern in STORE_FILE_PATTERNS.items():
        if any(re.fullmatch(pattern, name) for name in files.list_files(root / area)):
            return False
    others = (path for path in root.rglob("*") if path != root / "survey.json")
    return root.is_file() or any(path.is_file() and not is_litter(path.name) for path in others)


def listing_name(manifest: Manifest) -> str:
    return f"{manifest.folder_name}.json"


def withdraw(place: Location) -> None:
    """Remove an artifact's manifest, and keep the list of its files for `gc`."""
    if manifest := read_manifest(place / MANIFEST):
        files.write_note(place / listing_name(manifest), manifest.files)
    files.remove(place / MANIFEST)


def own_artifact_files(place: Location) -> list[str]:
    """List the unchanged files that we wrote under an artifact's key, in the order of removal.

    The listings come last, so that an interrupted removal can still identify the remaining files.
    """
    states, manifest = files.list_files(place), read_manifest(place / MANIFEST)
    contents = {match[0] for name in states if (match := re.match(r"[0-9a-f]{8}(?=[/.])", name))}
    removable, records = [], [MANIFEST, listing_name(manifest)] if manifest else []
    for content in sorted(contents):
        names = [name.partition("/")[2] for name in states if name.startswith(f"{content}/")]
        if manifest and manifest.folder_name == content:
            listed, verified_at = manifest.files, states[MANIFEST].modified
        elif proven := _listing(place, content, names):
            listed, verified_at = proven, 0
            records += [f"{content}.json"]
        else:
            continue
        for name in listed.keys() & set(names):
            if is_unchanged(place / content / name, listed[name], verified_at):
                removable.append(f"{content}/{name}")
    removable += filter(files.is_draft, states)
    return [*sorted(removable), *dict.fromkeys([USED, MANIFEST, *records])] if records else []


def _listing(place: Location, content: str, names: list[str]) -> dict[str, str] | None:
    """Return the digests of the files that we wrote in the folder `content`, or None if unknown.

    The folder's name is derived from those digests, so it authenticates `CONTENT.json` or, when
    that file is missing, the folder's present files.
    """
    listed = files.read_json(place / f"{content}.json")
    if not isinstance(listed, dict):
        listed = {name: file_digest(place / content / name) for name in names}
    return listed if content_name(listed) == content else None


def remove_artifact(place: Location, names: list[str]) -> None:
    manifest = read_manifest(place / MANIFEST)
    withdraw(place)  # The manifest goes first, so that no run opens a partial artifact.
    if manifest and not manifest.files:
        remove_files(place / manifest.folder_name, [])
    remove_files(place, names)


def own_work_files(work: Location) -> list[str]:
    names = files.list_files(work)
    return [name for name in names if re.fullmatch(WORK_FILE, name) or files.is_draft(name)]


def remove_work(work: Location) -> None:
    if isinstance(work, Path):
        for name in SCRATCH:
            files.remove(work / name)
    remove_files(work, [MANIFEST, *own_work_files(work)])


def make_room(root: Location, path: Location, digest: str) -> bool:
    """Return whether `path` has to be written. If it has other content, move it to `changed/`."""
    # In the other order, a file that another worker uploads meanwhile would be taken as changed.
    if not path.exists():
        return True
    if is_unchanged(path, digest):
        return False
    backup = root / "changed" / uuid.uuid4().hex[:8] / path.name
    files.move(path, backup)
    logger.warning("%s had been changed, so it was moved to %s.", path, backup)
    return True
