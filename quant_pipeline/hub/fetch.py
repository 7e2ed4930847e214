"""Pin a model's revision and fetch its files, from the hub, a folder or S3."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from quant_pipeline.checkpoint.files import read_config, read_headers
from quant_pipeline.checkpoint.source_files import (
    INDEX,
    TEMPLATES,
    is_paperwork,
    is_weights,
    model_files,
    refuse_quantized,
    refuse_unusable_files,
)
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.fs import files
from quant_pipeline.fs.digests import file_digest, value_digest
from quant_pipeline.fs.faults import explain_storage_faults
from quant_pipeline.hub import hub_api
from quant_pipeline.hub.names import is_on_hub, parse_model

HASHING_THREADS = 8

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelRef:
    name: str
    # On the hub, a commit. Elsewhere, the digest of the model's content.
    revision: str


def model_name(text: str) -> str:
    """The name that partitions and pointers know a typed model by. Needs no network."""
    return parse_model(text)[0]


def resolve_model(text: str) -> ModelRef:
    name, revision = parse_model(text)
    if not is_on_hub(name):
        return ModelRef(name, _digest_of_folder(name))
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
    """Names what the model computes with: a commit to its card leaves this as it is."""
    if not is_on_hub(ref.name):
        return ref.revision
    listing = _hub_listing(ref)
    return value_digest({name: listing[name][0] for name in _content_files(list(listing))})


def weights_bytes(ref: ModelRef) -> int:
    sizes = _sizes(ref)
    return sum(sizes[name] for name in model_files(sizes) if is_weights(name))


def fetch_config(ref: ModelRef) -> Path:
    """A folder with the model's small files and tensor names. No weights are downloaded."""
    names = list(_sizes(ref))
    refuse_unusable_files(ref.name, names)
    if ref.name.startswith("/"):
        folder = Path(ref.name)
    else:
        folder = _cached(ref) / "config"
        files.write_note(_cached(ref) / "used", time.time())
        _gather(ref, [name for name in model_files(names) if not is_weights(name)], folder)
    refuse_quantized(ref.name, read_config(folder), names)
    if folder != Path(ref.name) and not (folder / INDEX).exists():
        _write_index(ref, folder)
    return folder


def fetch_model(ref: ModelRef) -> Path:
    """A folder with the model's small files and safetensors."""
    folder = fetch_config(ref)
    if folder != Path(ref.name):
        folder = _cached(ref) / "model"
        _gather(ref, model_files(_sizes(ref)), folder)
    elif _digest_of_folder(ref.name) != ref.revision:
        raise _changed(ref)
    return folder


def _content_files(names: list[str]) -> list[str]:
    return [name for name in model_files(names) if not is_paperwork(name)]


def _cached(ref: ModelRef) -> Path:
    return files.cache_folder("models") / value_digest([ref.name, ref.revision])


def _sizes(ref: ModelRef) -> dict[str, int]:
    if is_on_hub(ref.name):
        return {name: size for name, (_, size) in _hub_listing(ref).items()}
    return {name: state.size for name, state in _folder_listing(ref.name).items()}


def _hub_listing(ref: ModelRef) -> dict[str, tuple[str, int]]:
    """A commit never changes, so the hub is asked once."""
    path = _cached(ref) / "listing.json"
    listing = files.read_json(path)
    if listing is None:
        listing = hub_api.list_commit(ref.name, ref.revision)
        files.write_note(path, listing)
    return listing


def _folder_listing(name: str) -> dict[str, files.FileState]:
    folder = files.locate(name)
    if not isinstance(folder, Path):
        with explain_storage_faults(name):
            if listing := files.list_files(folder):
                return listing
    elif folder.is_dir():
        # Not recursive: a training run's folder holds many checkpoints below its own files.
        paths = [*folder.iterdir(), *folder.glob(f"{TEMPLATES}/*")]
        return {str(p.relative_to(folder)): files.file_state(p) for p in paths if p.is_file()}
    raise Refusal(f"There is no folder {name}.", "Give the folder that holds config.json.")


def _digest_of_folder(name: str) -> str:
    listing = _folder_listing(name)
    refuse_unusable_files(name, listing)
    content = _content_files(list(listing))
    if not name.startswith("/"):
        # S3 hashes what it stores, so nothing is downloaded to learn that nothing changed.
        return value_digest({file: listing[file].stamp for file in content})
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        digests = pool.map(file_digest, [Path(name, file) for file in content])
        return value_digest(dict(zip(content, digests, strict=True)))


def _gather(ref: ModelRef, names: list[str], folder: Path) -> None:
    """Put exactly these files in `folder`, whatever else the hub's cache holds."""
    missing = [name for name in names if not (folder / name).exists()]
    with explain_storage_faults(ref.name):
        for name in missing:
            with files.replacing(folder / name) as draft:
                if is_on_hub(ref.name):
                    draft.symlink_to(hub_api.download(ref.name, ref.revision, name).resolve())
                    continue
                files.download(files.locate(ref.name) / name, draft)
                if _digest_of_folder(ref.name) != ref.revision:
                    raise _changed(ref)


def _write_index(ref: ModelRef, folder: Path) -> None:
    """List the tensors of a model that has no index, from its headers."""
    if is_on_hub(ref.name):
        names = [name for name in model_files(_sizes(ref)) if is_weights(name)]
        places = hub_api.locate_tensors(ref.name, ref.revision, names)
    else:
        with explain_storage_faults(ref.name):
            headers = read_headers(cast(Path, files.locate(ref.name)))
        places = {tensor: info.file.name for tensor, info in headers.items()}
    files.write_json(folder / INDEX, {"metadata": {}, "weight_map": places})


def _changed(ref: ModelRef) -> Refusal:
    return Unavailable(
        f"{ref.name} has changed since this run pinned it.", "Start a new run of the whole chain."
    )
