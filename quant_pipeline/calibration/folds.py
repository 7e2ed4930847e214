"""Changing the basis of the channels between two parts of a layer, without changing the layer."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quant_pipeline.models.layer import Layer


@dataclass(frozen=True)
class Link:
    """Channels that one module writes and only `readers` read. Tracing finds these."""

    producer: str
    readers: tuple[str, ...]
    width: int
    # Readers may see each run of `head` channels several times, as in grouped-query attention.
    head: int
    # For a norm: its gain is `weight + gain_offset`.
    gain_offset: float | None = None
    # Whether any invertible matrix within a head keeps the function.
    mixable: bool = False


@dataclass(frozen=True)
class Fold:
    """Activations are divided by `scale`, then each head's multiplied by `mix`."""

    link: Link
    scale: Tensor
    mix: Tensor | None = None

    def activations(self, x: Tensor) -> Tensor:
        return self._apply(x, 1 / self.scale, self.mix)

    def weights(self, weight: Tensor) -> Tensor:
        inverse = None if self.mix is None else torch.linalg.inv_ex(self.mix).inverse.mT
        return self._apply(weight, self.scale, inverse)

    def _apply(self, x: Tensor, scale: Tensor, mix: Tensor | None) -> Tensor:
        scale = scale.view(-1, 1, self.link.head)
        heads = x.unflatten(-1, (len(scale), -1, self.link.head)) * scale
        if mix is not None:
            heads = torch.einsum("...grd,gde->...gre", heads, mix)
        return heads.flatten(-3)


def storable(fold: Fold, layer: Layer) -> Fold:
    """Nudge the scale so that the norm's new gain is exact in the dtype that stores it."""
    offset = fold.link.gain_offset
    if offset is None:
        return fold
    stored = layer.tensor(f"{fold.link.producer}.weight")
    gain = stored.float() + offset
    rounded = (gain / fold.scale - offset).to(stored.dtype).float() + offset
    nudged = gain / rounded
    return replace(fold, scale=torch.where(nudged.isfinite() & (nudged > 0), nudged, 1.0))


def folded_tensors(layer: Layer, folds: list[Fold]) -> dict[str, Tensor]:
    """The float32 tensors that these folds change, by checkpoint name."""
    changed: dict[str, Tensor] = {}

    def current(name: str) -> Tensor:
        return changed[name] if name in changed else layer.tensor(name).float()

    def tensors_of(module: str) -> list[str]:
        return [name for name in (f"{module}.weight", f"{module}.bias") if name in layer.views]

    for fold in folds:
        link = fold.link
        for name in tensors_of(link.producer):
            offset = link.gain_offset if link.gain_offset and name.endswith(".weight") else 0.0
            channels_last = current(name).movedim(0, -1) + offset
            changed[name] = (fold.activations(channels_last) - offset).movedim(-1, 0)
        for reader in link.readers:
            changed[f"{reader}.weight"] = fold.weights(current(f"{reader}.weight"))
    return changed
