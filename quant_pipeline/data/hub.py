"""Data sets that `datasets` reads: those on the hub, streamed, and `save_to_disk` folders."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from urllib.parse import unquote

from huggingface_hub import HfApi, errors

from quant_pipeline.data.rows import Row
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.files import Location
from quant_pipeline.hub.hub_api import TIMEOUT_SECONDS, explain_hub_errors

PREFIX = re.compile(r"(hf://|(https?://)?(www\.)?(huggingface\.co|hf\.co)/)datasets/")
NAME = r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)"
TYPED = re.compile(NAME + r"(@(?P<revision>[^:]+))?(:(?P<config>[^:]*)(:(?P<split>[\w.]+))?)?")
PASTED = re.compile(
    NAME + r"(/tree/(?P<revision>[^/]+)|/viewer(/(?P<config>[^/]+)(/(?P<split>[^/]+))?)?)?"
)


@dataclass(frozen=True)
class HubDataset:
    name: str
    revision: str | None
    config: str | None
    split: str | None

    def identity(self) -> dict[str, Any]:
        # A commit pins the data already, so `plan` and a stored run don't need the hub.
        is_pinned = re.fullmatch("[0-9a-f]{40}", self.revision or "")
        commit = self.revision if is_pinned else self._commit()
        return {"hub": self.name, "commit": commit, "config": self.config, "split": self.split}

    @property
    def address(self) -> str:
        """The data set's name in the form that `--calibration` accepts."""
        revision = f"@{self.revision}" if self.revision else ""
        return f"{self.name}{revision}:{self.config or ''}:{self.split or ''}".rstrip(":")

    def rows(self, column: str | None) -> Iterator[Row]:
        datasets = _import_datasets()
        with explain_hub_errors(f"datasets/{self.name}"):
            try:
                splits = datasets.load_dataset(
                    self.name, self.config, revision=self._commit(), streaming=True
                )
            except (ValueError, RuntimeError, FileNotFoundError) as error:
                raise Refusal(
                    f"The data set {self.name} can't be opened: {str(error).splitlines()[0]}",
                    _how_to_choose(self.name, str(error)),
                ) from error
            records = _choose_split(splits, self.split, self.name).decode(False)
            yield from _rows(records, self.name)

    def _commit(self) -> str:
        with explain_hub_errors(f"datasets/{self.name}"):
            try:
                info = HfApi().dataset_info(
                    self.name, revision=self.revision, timeout=TIMEOUT_SECONDS
                )
            except errors.GatedRepoError:
                raise
            except (errors.RepositoryNotFoundError, errors.HFValidationError):
                raise Refusal(
                    f"{self.name} is neither a file, a folder nor a data set on the hub.",
                    "Check the spelling; a private data set needs a valid HF_TOKEN.",
                ) from None
        return str(info.sha)


def read_saved(folder: Location) -> Iterator[Row]:
    """Yield the rows of one split that `save_to_disk` wrote."""
    datasets = _import_datasets()
    try:
        dataset = datasets.Dataset.load_from_disk(str(folder))
    except (ValueError, KeyError, OSError) as error:
        cause = f"The saved data set {folder.name} is damaged: {error}"
        raise Refusal(cause, "Save it again.") from error
    # Read Arrow batches, so that images and audio are not decoded.
    batches = dataset.with_format("arrow").iter(batch_size=8)
    yield from _rows((row for batch in batches for row in batch.to_pylist()), folder.name)


def parse_hub_dataset(text: str) -> HubDataset | None:
    """Read `org/name[@revision][:config[:split]]`, or the address of a data set's page."""
    match = TYPED.fullmatch(text)
    if prefix := PREFIX.match(text):
        rest = re.split("[?#]", text[prefix.end() :])[0].rstrip("/")
        match = TYPED.fullmatch(rest) or PASTED.fullmatch(rest)
    if not match:
        return None
    revision, config, split = (
        unquote(match[part]) if match[part] else None for part in ("revision", "config", "split")
    )
    return HubDataset(match["name"], revision, config, split)


def default_split(names: list[str]) -> str:
    return next((name for name in names if name.startswith("train")), names[0])


def _choose_split(splits: Any, split: str | None, name: str) -> Any:
    if split and split not in splits:
        cause = f"The data set {name} has no split {split!r}."
        raise Refusal(cause, f"Choose one of: {', '.join(splits)}.")
    return splits[split or default_split(list(splits))]


def _how_to_choose(name: str, error: str) -> str:
    configs = re.search(r"available configs: (\[.*\])", error)
    listed = f" Its configs are {configs[1]}." if configs else ""
    return f"Name a config and a split as {name}:CONFIG:SPLIT, or use a file.{listed}"


def _rows(records: Any, name: str) -> Iterator[Row]:
    for number, record in enumerate(records, 1):
        yield Row(name, f"row {number}", record)


def _import_datasets() -> ModuleType:
    import datasets

    # By default, `datasets` reports every load to a download counter.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    return datasets
