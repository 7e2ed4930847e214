"""Pin a model's revision and fetch its files, from the hub, a folder or S3."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

from quant_pipeline.checkpoint.encoded import refuse_undecodable
from quant_pipeline.checkpoint.file_names import is_card_or_licence
from quant_pipeline.checkpoint.files import read_config, read_header, stand_in_index
from quant_pipeline.checkpoint.source_files import (
    ModelFiles,
    local_files,
    model_files,
    refuse_unusable_source,
)
from quant_pipeline.checkpoint.weight_files import INDEX
from quant_pipeline.errors import Refusal, SourceChanged, Unavailable
from quant_pipeline.fs import files
from quant_pipeline.fs.digests import file_digest, value_digest
from quant_pipeline.fs.faults import explain_storage_faults
from quant_pipeline.fs.files import FileState
from quant_pipeline.hub import hub_api
from quant_pipeline.hub.former_revision import formerly_hashed
from quant_pipeline.hub.names import is_on_hub, parse_model

HASHING_THREADS = 8
HEADER_THREADS = 8

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelRef:
    name: str
    # A commit for a model on the hub, and otherwise a digest of the model's files.
    revision: str


@dataclass(frozen=True)
class Listing:
    files: ModelFiles
    states: dict[str, FileState]


def model_name(text: str) -> str:
    """Return the name that partitions and pointers use for a model, without using the network."""
    return parse_model(text)[0]


def resolve_model(text: str) -> ModelRef:
    """Pin a model to its current revision, or to the last one seen if the hub is unreachable."""
    name, revision = parse_model(text)
    if not is_on_hub(name):
        return ModelRef(name, _digest(name, _list_folder(name)))
    last_seen = files.cache_folder("revisions") / value_digest([name, revision])
    try:
        info = hub_api.describe(name, revision)
        found = [info.id, str(info.sha)]
        files.write_note(last_seen, found)
    except Unavailable as error:
        if not (found := files.read_json(last_seen)):
            raise
        logger.warning("%s Using the revision last seen, %s.", error.cause, found[1])
    return ModelRef(*found)


def content_digest(ref: ModelRef) -> str:
    """Return a digest of the model's files, apart from its model card and licence."""
    if not is_on_hub(ref.name):
        return ref.revision
    return _digest(ref.name, list_source(ref))


def former_revision(name: str) -> str:
    """Return the revision that older recipes record for a folder or S3 prefix with these files."""
    folder = files.locate(name)
    with explain_storage_faults(name):
        states = files.list_files(folder)
        if isinstance(folder, Path):
            # `list_files` doesn't follow links to folders, so list those separately.
            for link in (path for path in folder.iterdir() if path.is_symlink() and path.is_dir()):
                states |= {f"{link.name}/{n}": state for n, state in files.list_files(link).items()}
        return _digest_of(name, formerly_hashed(states, cast(Path, folder).joinpath), states)


def left_behind(ref: ModelRef) -> list[str]:
    """List the files and folders beside the model that no loader reads and no release includes."""
    return list_source(ref).files.left_behind


def weights_bytes(ref: ModelRef) -> int:
    source = list_source(ref)
    return sum(source.states[name].size for name in source.files.weights)


def fetch_config(ref: ModelRef) -> Path:
    """Fetch the model's small files and tensor names, but no weights, and return the folder."""
    source = list_source(ref)
    if ref.name.startswith("/"):
        folder = Path(ref.name)
    else:
        folder = _cached(ref) / "config"
        files.write_note(_cached(ref) / "used", time.time())
        small = [name for name in source.files.others if not name.endswith(".safetensors")]
        _gather(ref, source, small, folder)
    refuse_undecodable(ref.name, read_config(folder), source.files.names)
    if folder != Path(ref.name):
        _write_index(ref, source, folder)
    return folder


def fetch_model(ref: ModelRef) -> Path:
    """Fetch the model's small files and safetensors, and return the folder."""
    folder, source = fetch_config(ref), list_source(ref)
    if folder != Path(ref.name):
        folder = _cached(ref) / "model"
        _gather(ref, source, source.files.all, folder)
    else:
        _refuse_if_changed(ref, source)
    return folder


def list_source(ref: ModelRef) -> Listing:
    return _list_commit(ref) if is_on_hub(ref.name) else _list_folder(ref.name)


def _cached(ref: ModelRef) -> Path:
    return files.cache_folder("models") / value_digest([ref.name, ref.revision])


def _list_commit(ref: ModelRef) -> Listing:
    """List a commit's files. The listing is cached, because a commit never changes."""
    path = _cached(ref) / "listing.json"
    listing = files.read_json(path)
    if listing is None:
        listing = hub_api.list_commit(ref.name, ref.revision)
        files.write_note(path, listing)
    found = model_files(
        listing, partial(hub_api.download, ref.name, ref.revision), partial(_header, ref)
    )
    refuse_unusable_source(ref.name, found)
    states = {name: FileState(size, 0, blob) for name, (blob, size) in listing.items()}
    return Listing(found, states)


def _list_folder(name: str) -> Listing:
    folder = files.locate(name)
    with explain_storage_faults(name):
        if isinstance(folder, Path) and folder.is_dir():
            found = local_files(folder)
            states = {
                file: files.file_state(folder / file) for file in found.all if file in found.names
            }
        elif not isinstance(folder, Path) and (states := files.list_files(folder)):
            found = model_files(states, cast(Path, folder).joinpath)
        else:
            raise Refusal(f"There is no folder {name}.", "Give the folder that holds config.json.")
    refuse_unusable_source(name, found)
    return Listing(found, states)


def _digest(name: str, source: Listing) -> str:
    content = [file for file in source.files.all if not is_card_or_licence(file)]
    return _digest_of(name, content, source.states)


def _digest_of(name: str, content: list[str], states: dict[str, FileState]) -> str:
    if not name.startswith("/"):
        # The hub and S3 hash what they store, so no weights are downloaded for this.
        return value_digest({file: states[file].stamp for file in content})
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        digests = pool.map(file_digest, [Path(name, file) for file in content])
        return value_digest(dict(zip(content, digests, strict=True)))


def _refuse_if_changed(ref: ModelRef, source: Listing) -> None:
    if not is_on_hub(ref.name) and _digest(ref.name, source) != ref.revision:
        raise SourceChanged(ref.name)


def _gather(ref: ModelRef, source: Listing, names: list[str], folder: Path) -> None:
    """Put exactly these files in `folder`, whatever else the hub's cache holds."""
    # The digest omits the model card and licence, so on S3 they can change within one revision.
    # Fetch them again if they have.
    card_stamps = {name: source.states[name].stamp for name in names if is_card_or_licence(name)}
    fetched = files.read_json(note := folder.with_suffix(".paperwork.json")) or {}
    if fetched != card_stamps and not is_on_hub(ref.name):
        for name in filter(is_card_or_licence, files.list_files(folder)):
            files.remove(folder / name)
        files.write_note(note, card_stamps)
    missing = [name for name in names if not (folder / name).exists()]
    if missing:
        _refuse_if_changed(ref, source)
    with explain_storage_faults(ref.name):
        for name in missing:
            with files.replacing(folder / name) as draft:
                if is_on_hub(ref.name):
                    draft.symlink_to(hub_api.download(ref.name, ref.revision, name).resolve())
                    continue
                remote = files.locate(ref.name)
                files.download(remote / name, draft)
                # The modification time reveals a file that was overwritten during the download and
                # restored.
                if files.list_files(remote).get(name) != source.states[name]:
                    raise SourceChanged(ref.name)


def _write_index(ref: ModelRef, source: Listing, folder: Path) -> None:
    """Write an index with the shapes of weights that aren't fetched yet.

    That lets the config be checked against the tensors before any weights are downloaded.
    """
    found, written = source.files.found, files.read_json(folder / INDEX) or {}
    metadata = written.get("metadata", {})
    if "shapes" in metadata and metadata.get("files") == found.files:
        return
    _refuse_if_changed(ref, source)
    with ThreadPoolExecutor(HEADER_THREADS) as pool:
        shards = dict(zip(found.files, pool.map(partial(_header, ref), found.files), strict=True))
    files.write_json(folder / INDEX, stand_in_index(read_config(folder), found, shards))


def _header(ref: ModelRef, file: str) -> dict[str, Any]:
    """Return each tensor's dtype and shape.

    A hub commit never changes, so its headers are cached.
    """
    if not is_on_hub(ref.name):
        with explain_storage_faults(ref.name):
            header = read_header(cast(Path, files.locate(ref.name) / file))
        return {name: (info.dtype, info.shape) for name, info in header.items()}
    path = _cached(ref) / "headers" / value_digest(file)
    if (tensors := files.read_json(path)) is None:
        files.write_note(path, tensors := hub_api.describe_tensors(ref.name, ref.revision, file))
    return tensors
