"""Count a function's cost once, and reuse it for all calls with the same shapes."""

from collections.abc import Callable
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quant_pipeline.preflight.estimator.ledger import Cost, Ledger
from quant_pipeline.preflight.estimator.values import forget


class Recall:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        # For each call signature: its cost, with peak memory relative to the start of the call, and
        # the shapes of its result.
        self.known: dict[object, tuple[Cost, Any]] = {}

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        key, ledger = (function, _outline(args), _outline(tuple(kwargs.items()))), self.ledger
        if key not in self.known:
            held = ledger.held
            with ledger.apart() as cost:
                outline = _outline(function(*args, **kwargs))
            self.known[key] = replace(cost, peak_bytes=cost.peak_bytes - held), outline
        cost, outline = self.known[key]
        ledger.incur(cost)
        return _filled(ledger, outline)


class _Shape(tuple[Any, ...]):
    """A tensor's size, strides, dtype and device."""


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Shape((value.shape, value.stride(), value.dtype, value.device))
    if is_dataclass(value):
        return _outline(tuple(vars(value).values()))
    return tuple(map(_outline, value)) if isinstance(value, tuple) else value


def _filled(ledger: Ledger, outline: Any) -> Any:
    if isinstance(outline, _Shape):
        size, strides, dtype, device = outline
        forget(ledger, tensor := torch.empty_strided(size, strides, dtype=dtype, device=device))
        return tensor
    if isinstance(outline, tuple):
        return tuple(_filled(ledger, item) for item in outline)
    return outline
