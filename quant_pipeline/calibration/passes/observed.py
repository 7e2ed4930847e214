"""The first half of calibrating a layer: watch the original run, then fold."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor

from quant_pipeline.calibration.folding.folds import Fold, folded_tensors, storable
from quant_pipeline.calibration.folding.smoothing import choose_fold
from quant_pipeline.calibration.folding.tracing import Wiring
from quant_pipeline.calibration.methods import Methods
from quant_pipeline.calibration.passes.observer import Inputs
from quant_pipeline.formats import Format
from quant_pipeline.formats.hadamard import rotate
from quant_pipeline.models.inventory import Linear
from quant_pipeline.runtime.layer import Batch, Layer, Overlay
from quant_pipeline.runtime.ranks import ranks

SAMPLE_WEIGHT_ROWS = 1024
# Fewer sampled tokens than this say too little about a channel to scale it by.
FEWEST_SAMPLED_TOKENS = 16


@dataclass(frozen=True)
class ObservedLayer:
    original: Layer
    wiring: Wiring
    # By the first linear of each group.
    inputs: dict[str, Inputs]
    # By each linear that reads the folded channels.
    folds: dict[str, Fold]
    # Float32, by checkpoint name.
    folded: Mapping[str, Tensor]
    rotation: int | None

    @cached_property
    def groups(self) -> list[list[Linear]]:
        """Linears that share an input."""
        linears = {linear.name: linear for linear in self.original.linears}
        return [[linears[name] for name in group] for group in self.wiring.inputs]

    def fold_input(self, leader: Linear, x: Tensor) -> Tensor:
        """In the basis that the codes are in."""
        folded = self.folds[leader.name].activations(x) if leader.name in self.folds else x
        return rotate(folded, self.rotation)

    def input_amax(self, leader: Linear) -> Tensor:
        return self.inputs[leader.name].amax_after(lambda x: self.fold_input(leader, x))

    def weight(self, linears: list[Linear]) -> Tensor:
        """Their folded and rotated weights, as one float32 matrix."""
        parts = [
            self.folded[one.weight]
            if one.weight in self.folded
            else self.original.tensor(one.weight)
            for one in linears
        ]
        return rotate(torch.cat(parts).float(), self.rotation)


def fold_layer(
    layer: Layer,
    wiring: Wiring,
    inputs: dict[str, Inputs],
    formats: dict[str, Format],
    methods: Methods,
    rotation: int | None,
    row_weights: Mapping[str, Tensor],
) -> ObservedLayer:
    folds = {}
    for number, link in [*enumerate(wiring.links)][ranks().index :: ranks().count]:
        seen = [inputs[name] for name in link.readers if name in inputs and inputs[name].tokens]
        readers = [name for name in link.readers if name in formats]
        if not (seen and readers):
            continue
        # One fold serves them all, so it is chosen for those that lose the most.
        format = min((formats[name] for name in readers), key=lambda one: one.weights.bits)
        method = methods(format)
        if not method.smoothing:
            continue
        weights = [layer.tensor(f"{name}.weight") for name in readers]
        if method.weigh_rows and row_weights.keys() >= {*readers}:
            usual = torch.cat([row_weights[name] for name in readers]).mean().clamp(min=1e-30)
            weights = [w * (row_weights[n] / usual) for n, w in zip(readers, weights, strict=True)]
        x = torch.cat(max(seen, key=lambda one: one.tokens).sample).float()
        if len(x) >= FEWEST_SAMPLED_TOKENS:
            stride = max(1, sum(map(len, weights)) // SAMPLE_WEIGHT_ROWS) | 1
            sample = torch.cat([weight[::stride] for weight in weights]).float()
            folds[number] = storable(choose_fold(link, x, sample, format, method), layer)
    chosen = [fold for _, fold in sorted(chain(*(one.items() for one in ranks().gather(folds))))]
    by_reader = {reader: fold for fold in chosen for reader in fold.link.readers}
    return ObservedLayer(layer, wiring, inputs, by_reader, folded_tensors(layer, chosen), rotation)


def fold_error(layer: Layer, tensors: Mapping[str, Tensor], probe: Batch) -> float:
    """How far these tensors move what the layer adds to its input, as a share of it."""
    if not tensors:
        return 0.0
    wide, probe = layer.in_float32(), replace(probe, hidden=probe.hidden.float())
    before = wide.call(probe) - probe.hidden
    after = wide.with_overlay(Overlay(tensors)).call(probe) - probe.hidden
    errors = (after - before).norm(dim=-1) / before.norm(dim=-1).clamp(min=1e-30)
    # Not the maximum: storing a router's folded weights may tip a near tie between experts.
    return errors.quantile(0.9).item()
