"""The record in an output, which names its model and format and lists its files' digests.

Folders, S3 and the hub all use the record to decide whether a release may replace their content.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from quant_pipeline.errors import Refusal
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.fs.ownership import is_litter

RECORD = ".quant-pipeline.json"
ANOTHER = "Choose another --output."
OWNER_KEYS = {"model", "format", "source"}

Record = dict[str, Any]
# The SHA-256 of each released file that an output holds. Version 0.1.0 recorded no digests.
Served = dict[str, str | None]


@dataclass(frozen=True)
class Sender:
    """The run that is delivering a release to an output."""

    # The model's short name, the format, and as `source` a digest of the model's full name.
    owner: dict[str, str]
    is_trial: bool = False
    # Whether a release in the store has a file with this digest. Records that were written by
    # version 0.1.0 have no digests of their own.
    has_released: Callable[[str], bool] = lambda digest: False


def new_record(sender: Sender, digests: dict[str, str], **more: Any) -> Record:
    record = {**sender.owner, "trial": sender.is_trial, **more, "files": digests}
    return record | {"checksum": value_digest(record)}


def has_digests(record: Record) -> bool:
    return isinstance(record.get("files"), dict)


def served_files(record: Record, found: Iterable[str]) -> Served:
    """Return the files in `found` that `record` lists."""
    names = set(found)
    listed = names.intersection(record.get("files", names))
    return {name: record["files"][name] if has_digests(record) else None for name in listed}


def is_intact(record: Any) -> bool:
    """Return whether `record` was written by quant-pipeline and has not been edited."""
    if not isinstance(record, dict):
        return False
    rest = {key: value for key, value in record.items() if key != "checksum"}
    if has_digests(record):
        return bool(record.get("checksum") == value_digest(rest))
    return record.keys() - OWNER_KEYS in ({"files"}, {"checkpoints"})


def refuse_other_release(place: object, name: str, record: Any, sender: Sender) -> None:
    """Refuse to replace another model or format, or a published release with a trial.

    `name` is the file that `record` was read from.
    """
    if not is_intact(record):
        raise changed(place, name)
    owner = sender.owner | {key: record[key] for key in OWNER_KEYS & record.keys()}
    cause = f"{place} holds {owner['model']} in {owner['format']}"
    if any(owner[key] != sender.owner[key] for key in ("model", "format")):
        raise Refusal(f"{cause}.", "Choose another --output, with {model} or {format} in it.")
    if owner != sender.owner:
        cause = f"{cause}, made from another folder or URL of that name."
        raise Refusal(cause, "Choose another --output, or empty it.")
    if sender.is_trial and not record.get("trial", True):
        raise Refusal(f"{cause} as it was published, which a trial does not replace.", ANOTHER)


def refuse_other_files(
    place: object, found: Iterable[str], written: Iterable[str], is_unchanged: Callable[[str], bool]
) -> None:
    """Refuse if any file in `found` is not in `written`, or has changed. Files may be missing."""
    names, ours = sorted(name for name in found if not is_litter(name)), set(written)
    if foreign := next((name for name in names if name not in ours), None):
        cause = f"{place} holds {foreign}, which no earlier --output put there."
        raise Refusal(cause, "Move it elsewhere, or choose another --output.")
    if edited := next((name for name in names if not is_unchanged(name)), None):
        raise changed(place, edited)


def changed(place: object, name: str) -> Refusal:
    return Refusal(
        f"{name} in {place} has been changed since it was released, and would be lost.",
        "Move it elsewhere or delete it, or choose another --output.",
    )
