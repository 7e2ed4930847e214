"""Choose a layer's folds from its observed inputs, and hold the result for the fitting steps."""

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
# With fewer sampled tokens than this, channel statistics are too noisy to choose scales from.
MIN_SAMPLED_TOKENS = 16


@dataclass(frozen=True)
class ObservedLayer:
    """An original decoder layer, with its input statistics and the folds chosen from them."""

    original: Layer
    wiring: Wiring
    # Keyed by the leader of each input group.
    inputs: dict[str, Inputs]
    # Keyed by each linear layer that reads the folded channels.
    folds: dict[str, Fold]
    # The tensors that the folds changed, in float32, by checkpoint name.
    folded: Mapping[str, Tensor]
    rotation: int | None

    @cached_property
    def groups(self) -> list[list[Linear]]:
        """The groups of linear layers that share an input."""
        linears = {linear.name: linear for linear in self.original.linears}
        return [[linears[name] for name in group] for group in self.wiring.inputs]

    def fold_input(self, leader: Linear, x: Tensor) -> Tensor:
        """Map the original's activations into the folded and rotated basis that the codes use."""
        folded = self.folds[leader.name].activations(x) if leader.name in self.folds else x
        return rotate(folded, self.rotation)

    def input_amax(self, leader: Linear) -> Tensor:
        return self.inputs[leader.name].amax_after(lambda x: self.fold_input(leader, x))

    def weight(self, linears: list[Linear]) -> Tensor:
        """Return these linear layers' folded and rotated weights, stacked as one float32 matrix."""
        parts = [
            self.folded[linear.weight]
            if linear.weight in self.folded
            else self.original.tensor(linear.weight)
            for linear in linears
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
    """Choose the smoothing scales of every link. The ranks divide the links among themselves."""
    folds = {}
    for number, link in [*enumerate(wiring.links)][ranks().index :: ranks().count]:
        seen = [inputs[name] for name in link.readers if name in inputs and inputs[name].tokens]
        readers = [name for name in link.readers if name in formats]
        if not (seen and readers):
            continue
        # All readers share one fold, so it is chosen for the lowest-precision format among them.
        format = min(
            (formats[name] for name in readers), key=lambda candidate: candidate.weights.bits
        )
        method = methods(format)
        if not method.smoothing:
            continue
        weights = [layer.tensor(f"{name}.weight") for name in readers]
        if method.weigh_rows and row_weights.keys() >= {*readers}:
            mean_weight = torch.cat([row_weights[name] for name in readers]).mean().clamp(min=1e-30)
            weights = [
                w * (row_weights[n] / mean_weight) for n, w in zip(readers, weights, strict=True)
            ]
        x = torch.cat(max(seen, key=lambda stats: stats.tokens).sample).float()
        if len(x) >= MIN_SAMPLED_TOKENS:
            stride = max(1, sum(map(len, weights)) // SAMPLE_WEIGHT_ROWS) | 1
            sample = torch.cat([weight[::stride] for weight in weights]).float()
            folds[number] = storable(choose_fold(link, x, sample, format, method), layer)
    chosen = [fold for _, fold in sorted(chain(*(part.items() for part in ranks().gather(folds))))]
    by_reader = {reader: fold for fold in chosen for reader in fold.link.readers}
    return ObservedLayer(layer, wiring, inputs, by_reader, folded_tensors(layer, chosen), rotation)


def fold_error(layer: Layer, tensors: Mapping[str, Tensor], probe: Batch) -> float:
    """Return the relative change that the folded `tensors` cause in the layer's residual update."""
    if not tensors:
        return 0.0
    layer_fp32, probe = layer.in_float32(), replace(probe, hidden=probe.hidden.float())
    before = layer_fp32.call(probe) - probe.hidden
    after = layer_fp32.with_overlay(Overlay(tensors)).call(probe) - probe.hidden
    errors = (after - before).norm(dim=-1) / before.norm(dim=-1).clamp(min=1e-30)
    # Use a quantile, because casting a router's folded weights may flip a near tie between experts.
    return errors.quantile(0.9).item()
