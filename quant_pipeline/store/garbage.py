"""Garbage collection: removes the files that we wrote and that are neither published nor in use."""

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

# These stages' artifacts are needed only to quantize for another bit budget or engine. The codes
# alone are larger than a 4-bit checkpoint.
CODE_STAGES = ("calibration", "scores", "search")


@dataclass(frozen=True)
class Garbage:
    kind: str
    place: str
    # Hard links are counted in each artifact that has them, so less may be freed.
    bytes: int


def collect_garbage(
    store: Store, unused_since: float, keep: int, dry_run: bool, keep_codes: bool = False
) -> list[Garbage]:
    """Remove the artifacts that no run has used since the time `unused_since`, and list them.

    Published artifacts stay, and so do `keep` earlier checkpoints of each model and format.
    """
    with explain_storage_faults(store.url):
        if contents.holds_only_other_files(store.root):
            raise Refusal(
                f"{store.url} is not a store, so nothing was removed.",
                "Give the --store that your runs use, or leave it out for the default one.",
            )
        needed = {
            (stage, key)
            for stage, key in _published_artifacts(store, keep)
            if keep_codes or stage not in CODE_STAGES
        }
        areas = [("artifact", store.root / "artifacts"), ("unfinished", store.root / "work")]
        if store.local != store.root:
            areas += [("copy", store.local / "artifacts"), ("unfinished", store.local / "work")]
        garbage = []
        for kind, area in areas:
            for (stage, key), states in _by_artifact(area).items():
                if kind == "artifact" and (stage, key) in needed:
                    continue
                if _is_stale(states, unused_since):
                    garbage += _collect_place(
                        store, kind, area / stage / key, unused_since, dry_run
                    )
        return garbage + _collect_sources(unused_since, dry_run)


def _published_artifacts(store: Store, keep: int) -> set[tuple[str, str]]:
    """Return the stage and key of each artifact that a current release or a rollback needs."""
    needed: set[tuple[str, str]] = set()
    for latest in all_current(store):
        needed |= latest.artifacts.items()
        releases = history(store, latest.model, latest.format)
        # After a rollback the two orders differ. The first keeps the checkpoints for rolling back
        # further, and the second keeps those for undoing the rollback.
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


def _collect_place(
    store: Store, kind: str, place: Location, unused_since: float, dry_run: bool
) -> list[Garbage]:
    """Remove our files from one key's folder, unless a run has used it since it was listed."""
    is_work = kind == "unfinished"
    with suppress(Timeout), store.lock(place.parent.name, place.name).acquire(blocking=False):
        states = files.list_files(place)
        if not _is_stale(list(states.values()), unused_since):
            return []
        ours = contents.own_work_files(place) if is_work else contents.own_artifact_files(place)
        if not ours:
            return []
        if others := sorted(states.keys() - set(ours)):
            logger.warning("Keeping %s in %s: added or changed by hand.", ", ".join(others), place)
        if not dry_run:
            if is_work:
                contents.remove_work(place)
            else:
                contents.remove_artifact(place, ours)
        return [Garbage(kind, str(place), sum(states[n].size for n in states.keys() & set(ours)))]
    return []


def _collect_sources(unused_since: float, dry_run: bool) -> list[Garbage]:
    """Remove this machine's unused source models. The shared Hugging Face cache is not touched."""
    garbage = []
    for marker in files.cache_folder("models").glob(f"{'[0-9a-f]' * 24}/{contents.USED}"):
        if _is_stale([files.file_state(marker)], unused_since):
            folder, paths = marker.parent, _own_source_files(marker.parent)
            garbage.append(Garbage("source", str(folder), sum(p.lstat().st_size for p in paths)))
            if not dry_run:
                remove_files(folder, [str(path.relative_to(folder)) for path in paths])
    return garbage


def _own_source_files(folder: Path) -> list[Path]:
    """List a cached source's files: a full download from S3, or links and an index for the hub."""
    listing = folder / "listing.json"
    fetched = [path for part in ("config", "model") for path in (folder / part).rglob("*")]
    if not listing.exists():
        return [*filter(Path.is_file, fetched), folder / contents.USED]
    links_and_index = [path for path in fetched if path.is_symlink() or path.name == INDEX]
    return [*links_and_index, listing, folder / contents.USED]
