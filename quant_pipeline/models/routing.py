"""Which experts a model's routers choose, and how often two models choose differently."""

import torch
from torch import Tensor

from quant_pipeline.models.copies import to_host
from quant_pipeline.models.layer import LayerHook, Routing
from quant_pipeline.models.ranks import ranks


class Choices(LayerHook):
    def __init__(self) -> None:
        self._batches: list[Tensor] = []
        self._layers: list[Tensor] = []

    def route(self, routing: Routing) -> None:
        self._batches.append(to_host(routing.experts.short()))

    def end_layer(self) -> None:
        if batches := [batch for own in ranks().gather(self._batches) for batch in own]:
            self._layers.append(torch.cat(batches))
        self._batches = []

    def all(self) -> Tensor:
        """[layer with a router, token, choice], of all the ranks."""
        return torch.stack(self._layers) if self._layers else torch.empty(0, 0, 0)


def changed_share(original: Tensor, other: Tensor) -> float | None:
    """Of the original's choices, the share that the other lacks. Their order doesn't count."""
    if not original.numel():
        return None
    pairs = zip(original, other, strict=True)
    kept = sum(int((ours[:, :, None] == theirs[:, None]).any(-1).sum()) for ours, theirs in pairs)
    return 1 - kept / original.numel()
