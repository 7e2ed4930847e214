"""A request as a release may quote it, with an alias for each name that is the user's own."""

from collections.abc import Mapping
from typing import Any

from quant_pipeline.data.sources import SELF
from quant_pipeline.hub.names import alias
from quant_pipeline.schema.request import Request
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.chain import Chain

# What pins one source's contents, as the dataset's key holds it.
Pin = Any


def public_request(store: Store, chain: Chain) -> Request:
    request, pins = chain.request, _pins(store, chain)
    sources = [*map(_public_source, request.calibration, pins["calibration"])]
    evaluation = request.evaluation and _public_source(request.evaluation, pins["evaluation"])
    is_private = sources != request.calibration or evaluation != request.evaluation
    changes = {
        "calibration": sources,
        "evaluation": evaluation,
        "column": alias(request.column) if request.column and is_private else request.column,
        "task_path": request.task_path and "DIR",
    }
    return request.model_copy(update=changes)


def public_pins(store: Store, chain: Chain) -> dict[str, Any]:
    pins = _pins(store, chain)
    return {
        "calibration": [*map(_public_pin, pins["calibration"])],
        "evaluation": _public_pin(pins["evaluation"]),
    }


def _public_pin(pin: Pin) -> Pin:
    """The digests of a file or folder, without its name."""
    return {key: pin[key] for key in pin if key != "name"} if isinstance(pin, Mapping) else pin


def _pins(store: Store, chain: Chain) -> Mapping[str, Any]:
    dataset = store.manifest("dataset", chain.keys["dataset"])
    assert dataset
    return dataset.identity["text"]


def _public_source(text: str, pin: Pin) -> str:
    """Only the pin tells a hub data set from a relative path of the same spelling."""
    return text if pin == SELF or "hub" in pin else alias(pin["name"])
