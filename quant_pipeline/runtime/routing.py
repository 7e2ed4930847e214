"""Record which experts a model's routers choose, and compare the choices of two models."""

import torch
from torch import Tensor

from quant_pipeline.devices.copies import to_host
from quant_pipeline.runtime.layer import LayerHook, Routing
from quant_pipeline.runtime.ranks import ranks


class Choices(LayerHook):
    def __init__(self) -> None:
        self._batches: list[Tensor] = []
        self._layers: list[Tensor] = []

    def route(self, routing: Routing) -> None:
        self._batches.append(to_host(routing.experts.short()))

    def end_layer(self) -> None:
        if batches := [
            batch for rank_batches in ranks().gather(self._batches) for batch in rank_batches
        ]:
            self._layers.append(torch.cat(batches))
        self._batches = []

    def all(self) -> Tensor:
        """Return the choices of all ranks, as [layer with a router, token, top-k slot]."""
        return torch.stack(self._layers) if self._layers else torch.empty(0, 0, 0)


def changed_share(original: Tensor, other: Tensor) -> float | None:
    """Return the fraction of the original's expert choices that `other` lacks, ignoring order."""
    if not original.numel():
        return None
    pairs = zip(original, other, strict=True)
    kept = sum(int((ours[:, :, None] == theirs[:, None]).any(-1).sum()) for ours, theirs in pairs)
    return 1 - kept / original.numel()
