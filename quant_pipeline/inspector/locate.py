"""Open a checkpoint that is in a local folder, on the Hugging Face Hub or on S3."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from upath import UPath

from quant_pipeline.checkpoint.encoded import MODELOPT_CONFIG
from quant_pipeline.checkpoint.files import read_header
from quant_pipeline.checkpoint.source_files import model_files, refuse_unusable_files
from quant_pipeline.checkpoint.weight_files import INDEX
from quant_pipeline.errors import Refusal
from quant_pipeline.fs import files
from quant_pipeline.fs.faults import explain_storage_faults
from quant_pipeline.hub.names import is_on_hub, parse_model
from quant_pipeline.inspector.stored import StoredCheckpoint


@contextmanager
def open_checkpoint(text: str, weights: bool) -> Iterator[StoredCheckpoint]:
    """Open a checkpoint, downloading a remote one's small files to a temporary folder.

    Remote weights are downloaded only if `weights` is set. Otherwise they are read by byte range.
    """
    name, revision = parse_model(text)
    if name.startswith("/"):
        yield StoredCheckpoint(_existing(name))
        return
    opener = _open_on_hub(name, revision) if is_on_hub(name) else _open_on_s3(name)
    with TemporaryDirectory() as scratch, opener as (remote, names, download):
        refuse_unusable_files(name, names)

        def fetch(file: str) -> Path:
            if not (target := Path(scratch, file)).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                download(file, target)
            return target

        found = model_files(names, fetch, lambda file: read_header(remote / file))
        for file in found.all:
            # Skip a missing shard here, because `check_index` reports it.
            if file in names and (weights or not file.endswith(".safetensors")):
                fetch(file)
        yield StoredCheckpoint(Path(scratch), None, found, None if weights else remote)


@contextmanager
def open_configs(text: str) -> Iterator[Path]:
    """Yield a folder with a checkpoint's configs and its index. No weight file is downloaded."""
    name, revision = parse_model(text)
    if name.startswith("/"):
        yield _existing(name)
        return
    opener = _open_on_hub(name, revision) if is_on_hub(name) else _open_on_s3(name)
    with TemporaryDirectory() as scratch:
        with opener as (_, names, download):
            if "config.json" not in names:
                raise Refusal(f"{name} has no config.json.", "Give a model's checkpoint.")
            for file in {"config.json", MODELOPT_CONFIG, INDEX}.intersection(names):
                download(file, Path(scratch, file))
        yield Path(scratch)


def _existing(folder: str) -> Path:
    if not Path(folder).is_dir():
        raise Refusal(f"There is no folder {folder}.", "Give the folder that holds config.json.")
    return Path(folder)


@contextmanager
def _open_on_hub(name: str, revision: str | None) -> Iterator[tuple[Any, list[str], Any]]:
    from quant_pipeline.hub import hub_api

    found = hub_api.describe(name, revision)
    name, commit = found.id, str(found.sha)

    def download(file: str, target: Path) -> None:
        target.symlink_to(hub_api.download(name, commit, file).resolve())

    with hub_api.explain_hub_errors(name):
        yield UPath(f"hf://{name}@{commit}"), list(hub_api.list_commit(name, commit)), download


@contextmanager
def _open_on_s3(url: str) -> Iterator[tuple[Any, list[str], Any]]:
    remote = files.locate(url)

    def download(file: str, target: Path) -> None:
        files.download(remote / file, target)

    with explain_storage_faults(url):
        yield remote, list(files.list_files(remote)), download
