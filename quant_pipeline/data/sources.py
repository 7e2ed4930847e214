"""Opens the sources that `--calibration` and `--evaluation` name, and gives their cache keys."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quant_pipeline.data import hub
from quant_pipeline.data.files import READERS, kind_of, read_files
from quant_pipeline.data.rows import Row
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.digests import file_digest, value_digest
from quant_pipeline.fs.faults import explain_storage_faults
from quant_pipeline.fs.files import FileState, Location, file_state, list_files, locate

SELF = "self"
# A source larger than this is identified by its files' sizes and times, as one on S3 is by ETags. A
# run needs only the first few megabytes of a corpus, so hashing all of it would be wasteful.
MAX_HASHED_BYTES = 256 << 20
NOT_DATA = ("readme", "license", "licence", "changelog", "dataset_info", "dataset_infos")
KINDS = ", ".join(READERS)


@dataclass(frozen=True)
class Files:
    """A file, a folder of files, or one split of a `save_to_disk` folder; local or on S3."""

    name: str
    folder: Location
    states: dict[str, FileState]
    saved: bool = False

    def identity(self) -> dict[str, Any]:
        small = sum(state.size for state in self.states.values()) <= MAX_HASHED_BYTES
        hashed = small and isinstance(self.folder, Path)
        with _explain_faults(self.name):
            versions = {
                name: file_digest(self.folder / name) if hashed else state.stamp
                for name, state in self.states.items()
            }
        return {"name": self.name, "files": value_digest(versions)}

    def rows(self, column: str | None) -> Iterator[Row]:
        with _explain_faults(self.name):
            if self.saved:
                yield from hub.read_saved(self.folder)
            else:
                yield from read_files([self.folder / name for name in self.states], column)


Source = Files | hub.HubDataset


def open_source(text: str) -> Source:
    """Open a source, or refuse a missing one. A path wins over a hub data set of the same name."""
    dataset = hub.parse_hub_dataset(text)
    if dataset and hub.PREFIX.match(text):
        return dataset
    # Don't resolve a symbolic link: its suffix gives the file type, and its target may have none.
    path = locate(text) if "://" in text else Path(text).expanduser().absolute()
    with _explain_faults(text):
        if path.is_dir():
            return _open_folder(path)
        if path.is_file():
            if not kind_of(path.name):
                cause = f"The name of {text} doesn't tell what kind of file it is."
                raise Refusal(cause, f"Use one of {KINDS}, plain or as .gz, .bz2 or .xz.")
            return Files(path.name, path.parent, {path.name: file_state(path)})
    if dataset and not kind_of(text):
        return dataset
    raise Refusal(
        f"The file or folder {text} doesn't exist.",
        f"Give a path, an s3:// URL, a hub data set as org/name, or `{SELF}`.",
    )


def _open_folder(folder: Location) -> Files:
    name = folder.name
    if (listing := folder / "dataset_dict.json").is_file():
        folder = folder / hub.default_split(json.loads(listing.read_text())["splits"])
    states = list_files(folder)
    shards = {file: state for file, state in states.items() if file.endswith(".arrow")}
    if shards and "state.json" in states:
        return Files(name, folder, shards, saved=True)
    if chosen := {file: state for file, state in states.items() if _holds_data(file)}:
        return Files(name, folder, chosen)
    raise Refusal(f"The folder {name} holds no data files.", f"Add one of {KINDS}.")


def _holds_data(file: str) -> bool:
    segments = file.lower().split("/")
    hidden = any(segment.startswith((".", "__")) for segment in segments)
    return bool(kind_of(file)) and not hidden and segments[-1].split(".")[0] not in NOT_DATA


@contextmanager
def _explain_faults(name: str) -> Iterator[None]:
    try:
        with explain_storage_faults(name):
            yield
    except OSError as error:
        cause = f"{name} can't be read: {error.strerror or error}."
        raise Refusal(cause, "Check the path and its permissions.") from error
