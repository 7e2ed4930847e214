"""One look at one watched model."""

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
    name: str
    revision: str = ""
    content: str = ""
    # Why it can't be quantized as things stand.
    problem: str | None = None
    checked: float = 0


def look_again(last: Sighting, branch: str | None, is_named: bool = True) -> Sighting:
    """A model's trouble, whatever it is, becomes its `problem` and stops no other model."""
    seen = Sighting(name=last.name, checked=time.time())
    try:
        if is_on_hub(last.name):
            _look_on_hub(seen, last, branch, is_named)
        else:
            _look_in_folder(seen, last)
    except hub_api.RateLimited:
        raise
    except Exception as error:
        seen.problem = str(error)
        if isinstance(error, Unavailable):
            seen.revision = ""  # Not judged yet.
    return seen


def _look_on_hub(seen: Sighting, last: Sighting, branch: str | None, is_named: bool) -> None:
    info = hub_api.describe(last.name, branch)
    if comparable(info.id) != comparable(last.name):
        raise Refusal(f"{last.name} has moved to {info.id}.", "Name that in the watch list.")
    seen.name, seen.revision = info.id, str(info.sha)
    if seen.revision == last.revision and last.content:
        seen.content = last.content
        return
    files = [file.rfilename for file in info.siblings or []]
    refuse_adapter(seen.name, files)
    refuse_unusable_files(seen.name, files)
    refuse_undecodable(seen.name, info.config or {}, files)
    # An organisation's quantized models are mostly copies of ones that its pattern matches too.
    if not is_named and quantization_method(info.config or {}, files):
        raise Refusal(f"{seen.name} is already quantized.", "List it by name to take it anyway.")
    if info.gated:
        hub_api.refuse_without_access(seen.name)
    seen.content = fetch.content_digest(ModelRef(seen.name, seen.revision))


def _look_in_folder(seen: Sighting, last: Sighting) -> None:
    seen.revision = fetch.resolve_model(last.name).revision
    if seen.revision != last.content:
        folder = cast(Path, locate(last.name))
        with explain_storage_faults(folder):
            names = [path.name for path in folder.iterdir()]
            refuse_undecodable(last.name, read_config(folder), names)
            read_headers(folder)  # Refuses a copy that is still under way.
    seen.content = seen.revision
