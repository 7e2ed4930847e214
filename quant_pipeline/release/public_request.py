"""Replace the user's private names in a request with aliases, so that a release can quote it."""

from collections.abc import Mapping
from typing import Any

from quant_pipeline.data.sources import SELF
from quant_pipeline.hub.names import alias
from quant_pipeline.release.report.public import without_paths
from quant_pipeline.schema.request import Request
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.chain import Chain

# The digests or hub commit that identify one data source's contents in the dataset's cache key.
Pin = Any


def public_request(store: Store, chain: Chain) -> Request:
    """Return the request with its private data sources, column and task folder hidden."""
    request, pins = chain.request, _pins(store, chain)
    sources = [*map(_public_source, request.calibration, pins["calibration"])]
    evaluation = request.evaluation and _public_source(request.evaluation, pins["evaluation"])
    is_private = sources != request.calibration or evaluation != request.evaluation
    changes = {
        # It is spelled out in the other options, and may name a private folder.
        "like": None,
        "calibration": sources,
        "evaluation": evaluation,
        "column": alias(request.column) if request.column and is_private else request.column,
        "task_path": request.task_path and "DIR",
        # Adapters don't change the weights.
        "adapter": [],
        "engine_arg": [*map(without_paths, request.engine_arg)],
    }
    return request.model_copy(update=changes)


def public_pins(store: Store, chain: Chain) -> dict[str, Any]:
    """Return the pin of each data source, without private names."""
    pins = _pins(store, chain)
    return {
        "calibration": [*map(_public_pin, pins["calibration"])],
        "evaluation": _public_pin(pins["evaluation"]),
    }


def _public_pin(pin: Pin) -> Pin:
    """Remove a file's or folder's name from its pin, and keep its digests."""
    return {key: pin[key] for key in pin if key != "name"} if isinstance(pin, Mapping) else pin


def _pins(store: Store, chain: Chain) -> Mapping[str, Any]:
    dataset = store.manifest("dataset", chain.keys["dataset"])
    assert dataset
    return dataset.identity["text"]


def _public_source(text: str, pin: Pin) -> str:
    """Return `self` or a hub data set's name unchanged, and an alias for any other source.

    Only the pin tells a hub data set from a relative path with the same spelling.
    """
    return text if pin == SELF or "hub" in pin else alias(pin["name"])
