"""Finds a watched model's latest revision, and checks that it can be quantized."""

import time
from pathlib import Path
from typing import cast

from pydantic import BaseModel

from quant_pipeline.checkpoint.encoded import quantization_method, refuse_undecodable
from quant_pipeline.checkpoint.files import read_config, read_headers
from quant_pipeline.checkpoint.source_files import (
    refuse_adapter,
    refuse_unusable_files,
)
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.fs.faults import explain_storage_faults
from quant_pipeline.fs.files import locate
from quant_pipeline.hub import fetch, hub_api
from quant_pipeline.hub.fetch import ModelRef
from quant_pipeline.hub.names import is_on_hub
from quant_pipeline.watch.entries import comparable


class Sighting(BaseModel):
    """The result of checking a watched model once."""

    name: str
    revision: str = ""
    # The digest of the model's files, which is empty unless the model is usable.
    content: str = ""
    # Why the model can't be quantized at present.
    problem: str | None = None
    checked: float = 0


def check_model(previous: Sighting, branch: str | None, is_named: bool = True) -> Sighting:
    """Check a model again. Any error but a rate limit becomes its `problem`, and isn't raised."""
    latest = Sighting(name=previous.name, checked=time.time())
    try:
        if is_on_hub(previous.name):
            _check_on_hub(latest, previous, branch, is_named)
        else:
            _check_in_folder(latest, previous)
    except hub_api.RateLimited:
        raise
    except Exception as error:
        latest.problem = str(error)
        if isinstance(error, Unavailable):
            latest.revision = ""  # With no revision recorded, the next tick checks it again.
    return latest


def _check_on_hub(latest: Sighting, previous: Sighting, branch: str | None, is_named: bool) -> None:
    info = hub_api.describe(previous.name, branch)
    if comparable(info.id) != comparable(previous.name):
        raise Refusal(
            f"{previous.name} has moved to {info.id}.", "Use that name in the watch list."
        )
    latest.name, latest.revision = info.id, str(info.sha)
    if latest.revision == previous.revision and previous.content:
        latest.content = previous.content
        return
    files = [file.rfilename for file in info.siblings or []]
    refuse_adapter(latest.name, files)
    refuse_unusable_files(latest.name, files)
    refuse_undecodable(latest.name, info.config or {}, files)
    # An organisation's quantized models are mostly copies of ones that its pattern matches too.
    if not is_named and quantization_method(info.config or {}, files):
        raise Refusal(f"{latest.name} is already quantized.", "List it by name to take it anyway.")
    if info.gated:
        hub_api.refuse_without_access(latest.name)
    latest.content = fetch.content_digest(ModelRef(latest.name, latest.revision))


def _check_in_folder(latest: Sighting, previous: Sighting) -> None:
    latest.revision = fetch.resolve_model(previous.name).revision
    if latest.revision != previous.content:
        folder = cast(Path, locate(previous.name))
        with explain_storage_faults(folder):
            names = [path.name for path in folder.iterdir()]
            refuse_undecodable(previous.name, read_config(folder), names)
            read_headers(folder)  # This raises a refusal if the weights are still being copied.
    latest.content = latest.revision
