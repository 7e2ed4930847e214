"""Finds and removes what we wrote, if it is neither published nor in use."""

import logging
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from quant_pipeline.checkpoint.weight_files import INDEX
from quant_pipeline.errors import Refusal
from quant_pipeline.fs import files
from quant_pipeline.fs.faults import explain_storage_faults
from quant_pipeline.fs.files import FileState, Location
from quant_pipeline.fs.ownership import remove_files
from quant_pipeline.store import contents
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import all_current, history, rollback_order

logger = logging.getLogger(__name__)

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
        if contents.holds_only_other_files(store.root):
            raise Refusal(
                f"{store.url} is not a store, so nothing was removed.",
                "Give the --store that your runs use, or leave it out for the default one.",
            )
        needed = {each for each in _needed(store, keep) if keep_codes or each[0] not in CODES}
        areas = [("artifact", store.root / "artifacts"), ("unfinished", store.root / "work")]
        if store.local != store.root:
            areas += [("copy", store.local / "artifacts"), ("unfinished", store.local / "work")]
        found = []
        for kind, area in areas:
            for (stage, key), states in _by_artifact(area).items():
                if kind == "artifact" and (stage, key) in needed:
                    continue
                if _is_stale(states, unused_since):
                    found += _take(store, kind, area / stage / key, unused_since, dry_run)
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
        if re.match(f"{contents.STAGE_AND_KEY}/", name):
            stage, key, _ = name.split("/", 2)
            grouped[stage, key].append(state)
    return grouped


def _is_stale(states: list[FileState], unused_since: float) -> bool:
    # S3 may round its times down to the second.
    return all(state.modified + 1 < unused_since for state in states)


def _take(
    store: Store, kind: str, place: Location, unused_since: float, dry_run: bool
) -> list[Garbage]:
    """Remove our files from a place, unless a run has taken it up since the listing."""
    is_work = kind == "unfinished"
    with suppress(Timeout), store.lock(place.parent.name, place.name).acquire(blocking=False):
        states = files.list_files(place)
        if not _is_stale(list(states.values()), unused_since):
            return []
        own = contents.own_work_files(place) if is_work else contents.own_artifact_files(place)
        if not own:
            return []
        if others := sorted(states.keys() - set(own)):
            logger.warning("Keeping %s in %s: added or changed by hand.", ", ".join(others), place)
        if not dry_run:
            contents.remove_work(place) if is_work else contents.remove_artifact(place, own)
        return [Garbage(kind, str(place), sum(states[n].size for n in states.keys() & set(own)))]
    return []


def _collect_sources(unused_since: float, dry_run: bool) -> list[Garbage]:
    """This machine's downloads from S3. The hub's own cache is shared, and left alone."""
    found = []
    for marker in files.cache_folder("models").glob(f"{'[0-9a-f]' * 24}/{contents.USED}"):
        if _is_stale([files.file_state(marker)], unused_since):
            folder, own = marker.parent, _own_source_files(marker.parent)
            found.append(Garbage("source", str(folder), sum(p.lstat().st_size for p in own)))
            if not dry_run:
                remove_files(folder, [str(path.relative_to(folder)) for path in own])
    return found


def _own_source_files(folder: Path) -> list[Path]:
    """A model from S3 is downloaded whole. One from the hub is links and an index of ours."""
    listing = folder / "listing.json"
    fetched = [path for part in ("config", "model") for path in (folder / part).rglob("*")]
    if not listing.exists():
        return [*filter(Path.is_file, fetched), folder / contents.USED]
    own = [path for path in fetched if path.is_symlink() or path.name == INDEX]
    return [*own, listing, folder / contents.USED]
