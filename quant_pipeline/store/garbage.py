"""Finds and removes what is neither published nor in use."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from quant_pipeline.fs import files
from quant_pipeline.fs.faults import explain_storage_faults
from quant_pipeline.fs.files import FileState, Location
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.manifest import MANIFEST
from quant_pipeline.store.releases import all_current, history, rollback_order

# What only another budget or engine would need. The codes alone outweigh a 4-bit checkpoint.
CODES = ("calibration", "scores", "search")


@dataclass(frozen=True)
class Garbage:
    kind: str
    place: str
    # Hard links are counted in each artifact that has them, so less may be freed.
    bytes: int


def collect_garbage(
    store: Store, unused_since: float, keep: int, dry_run: bool, keep_codes: bool = False
) -> list[Garbage]:
    """Keeps what was used since then, what is published, and `keep` earlier checkpoints of each."""
    with explain_storage_faults(store.url):
        needed = {each for each in _needed(store, keep) if keep_codes or each[0] not in CODES}
        areas = [("artifact", store.root / "artifacts"), ("unfinished", store.root / "work")]
        if store.local != store.root:
            areas += [("copy", store.local / "artifacts"), ("unfinished", store.local / "work")]
        found = []
        for kind, area in areas:
            for (stage, key), states in _by_artifact(area).items():
                if kind == "artifact" and (stage, key) in needed:
                    continue
                if _is_stale(states, unused_since) and _take(
                    store, area / stage / key, unused_since, dry_run
                ):
                    size = sum(state.size for state in states)
                    found.append(Garbage(kind, str(area / stage / key), size))
        return found + _collect_sources(unused_since, dry_run)


def _needed(store: Store, keep: int) -> set[tuple[str, str]]:
    needed: set[tuple[str, str]] = set()
    for latest in all_current(store):
        needed |= latest.artifacts.items()
        releases = history(store, latest.model, latest.format)
        # After a rollback these differ: the way further back, and the way to undo it.
        for order in (rollback_order(releases), reversed(releases)):
            checkpoints = dict.fromkeys((release.stage, release.key) for release in order)
            needed.update(list(checkpoints)[: 1 + keep])
    return needed


def _by_artifact(area: Location) -> dict[tuple[str, str], list[FileState]]:
    grouped = defaultdict(list)
    for name, state in files.list_files(area).items():
        if len(parts := name.split("/")) > 2:
            grouped[parts[0], parts[1]].append(state)
    return grouped


def _is_stale(states: list[FileState], unused_since: float) -> bool:
    # S3 may round its times down to the second.
    return all(state.modified + 1 < unused_since for state in states)


def _take(store: Store, folder: Location, unused_since: float, dry_run: bool) -> bool:
    """Remove an artifact, unless a run has taken it up since the listing."""
    try:
        with store.lock(folder.parent.name, folder.name).acquire(blocking=False):
            if not _is_stale(list(files.list_files(folder).values()), unused_since):
                return False
            if not dry_run:
                files.remove(folder / MANIFEST)  # First, so that no one sees half an artifact.
                files.remove(folder)
    except Timeout:
        return False
    return True


def _collect_sources(unused_since: float, dry_run: bool) -> list[Garbage]:
    """This machine's downloads from S3. The hub's own cache is shared, and left alone."""
    found = []
    for marker in files.cache_folder("models").glob("*/used"):
        if _is_stale([files.file_state(marker)], unused_since):
            own: list[Path] = [path for path in marker.parent.rglob("*") if not path.is_symlink()]
            found.append(Garbage("source", str(marker.parent), sum(p.stat().st_size for p in own)))
            if not dry_run:
                files.remove(marker.parent)
    return found
