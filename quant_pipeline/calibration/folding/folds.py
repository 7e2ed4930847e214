"""Fold per-channel scales between two parts of a layer without changing the layer's function."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial, reduce

import torch
from torch import Tensor

from quant_pipeline.runtime.layer import Layer, Transform
from quant_pipeline.runtime.lazy import LazyTensors


@dataclass(frozen=True)
class Link:
    """Channels that `producer` writes and only `readers` read, where a scale can be folded."""

    producer: str
    readers: tuple[str, ...]
    width: int
    # Readers may see each run of `head` channels repeated, as in grouped-query attention.
    head: int
    # Set if the producer is a norm, whose gain is `weight + gain_offset` (1 in Gemma, for example).
    gain_offset: float | None = None


@dataclass(frozen=True)
class Fold:
    """The producer's activations are divided by `scale`, and its readers' weights multiplied."""

    link: Link
    scale: Tensor

    def activations(self, x: Tensor) -> Tensor:
        return self._apply(x, 1 / self.scale)

    def weights(self, weight: Tensor) -> Tensor:
        return self._apply(weight, self.scale)

    def _apply(self, x: Tensor, scale: Tensor) -> Tensor:
        scale = scale.view(-1, 1, self.link.head)
        return (x.unflatten(-1, (len(scale), -1, self.link.head)) * scale).flatten(-3)


def storable(fold: Fold, layer: Layer) -> Fold:
    """Adjust the fold's scale so that the norm's new gain is exact in the dtype that stores it."""
    offset = fold.link.gain_offset
    if offset is None:
        return fold
    stored = layer.tensor(f"{fold.link.producer}.weight")
    gain = stored.float() + offset
    rounded = (gain / fold.scale - offset).to(stored.dtype).float() + offset
    nudged = gain / rounded
    return replace(fold, scale=torch.where(nudged.isfinite() & (nudged > 0), nudged, 1.0))


def folded_tensors(layer: Layer, folds: list[Fold]) -> LazyTensors:
    """Return the tensors that these folds change, in float32, by checkpoint name."""
    steps: dict[str, list[Transform]] = defaultdict(list)
    for fold in folds:
        link = fold.link
        for part, offset in (("weight", link.gain_offset or 0.0), ("bias", 0.0)):
            if (name := f"{link.producer}.{part}") in layer.views:
                steps[name].append(partial(_fold_outputs, fold, offset))
        for reader in link.readers:
            steps[f"{reader}.weight"].append(fold.weights)

    def folded(name: str) -> Tensor:
        return reduce(lambda tensor, step: step(tensor), steps[name], layer.tensor(name).float())

    return LazyTensors({name: partial(folded, name) for name in steps})


def _fold_outputs(fold: Fold, offset: float, tensor: Tensor) -> Tensor:
    return (fold.activations(tensor.movedim(0, -1) + offset) - offset).movedim(-1, 0)
