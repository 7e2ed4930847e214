"""Choose a layer's folds from its observed inputs, and hold the result for the fitting steps."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

import torch
from torch import Tensor

from quant_pipeline.calibration.folding.folds import Fold, Link, folded_tensors, storable
from quant_pipeline.calibration.folding.smoothing import choose_fold
from quant_pipeline.calibration.folding.tracing import Wiring
from quant_pipeline.calibration.methods import Methods
from quant_pipeline.calibration.passes.observer import Inputs
from quant_pipeline.formats import Format
from quant_pipeline.formats.hadamard import rotate
from quant_pipeline.models.inventory import Linear
from quant_pipeline.runtime.layer import (
    Batch,
    FusedLinears,
    HiddenStates,
    Layer,
    Overlay,
    Transform,
)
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

    @cached_property
    def output_scales(self) -> dict[str, Tensor]:
        """The scales by which the folds divide the outputs of norms and linear layers."""
        return {fold.link.producer: fold.scale for fold in self.folds.values()}

    def fold_input(self, leader: Linear, x: Tensor) -> Tensor:
        """Map the original's activations into the folded and rotated basis that the codes use."""
        folded = self.folds[leader.name].activations(x) if leader.name in self.folds else x
        return rotate(folded, self.rotation)

    def input_map(self, leaders: list[Linear]) -> Transform:
        """Return `fold_input` for [expert, row, channel], with a leader for each expert."""
        folds = [self.folds.get(leader.name) for leader in leaders]
        if all(fold is folds[0] for fold in folds):
            return partial(self.fold_input, leaders[0])
        ones = torch.ones(leaders[0].columns, device=self.original.device)
        scales = torch.stack([fold.activations(ones) if fold else ones for fold in folds])
        return lambda x: rotate(x * scales[:, None], self.rotation)

    def input_amax(self, leader: Linear) -> Tensor:
        return self.inputs[leader.name].amax_after(lambda x: self.fold_input(leader, x))

    @cached_property
    def peaks(self) -> dict[str, Tensor]:
        """The input amax by role, because engines keep one input scale for a layer's experts."""
        by_role, peaks = defaultdict(list), {}
        for leader, *_ in self.groups:
            by_role[leader.role].append(leader)
        for role, leaders in by_role.items():
            if leaders[0].expert is None:
                peaks[role] = torch.stack([*map(self.input_amax, leaders)]).max()
            else:
                amax = torch.stack([self.inputs[leader.name].amax for leader in leaders])
                peaks[role] = Inputs(amax[:, None]).amax_after(self.input_map(leaders))
        return peaks

    def expert_weights(self, fused: list[FusedLinears]) -> Tensor:
        """Return `weight` for one product of some experts, as [expert, output, input]."""
        linears = [linear for members in fused for linear in members]
        return self.weight(linears).view(len(fused), -1, linears[0].columns)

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
    """Choose the smoothing scales of every link.

    A link inside an expert falls to the expert's owner, and the ranks divide the other links.
    """
    folds = {}
    for number, link in enumerate(wiring.links):
        seen = [inputs[name] for name in link.readers if name in inputs and inputs[name].tokens]
        readers = [name for name in link.readers if name in formats]
        if not (seen and readers):
            continue
        # All readers share one fold, so it is chosen for the lowest-precision format among them.
        format = min(
            (formats[name] for name in readers), key=lambda candidate: candidate.weights.bits
        )
        method = methods(format)
        sampled = max(seen, key=lambda stats: stats.tokens).sample
        if not method.smoothing or sum(map(len, sampled)) < MIN_SAMPLED_TOKENS:
            continue
        weighs = method.weigh_rows and row_weights.keys() >= {*readers}
        if weights := _sampled_rows(layer, link, number, readers, row_weights if weighs else {}):
            x, sample = torch.cat(sampled).float(), torch.cat(weights).float()
            folds[number] = storable(choose_fold(link, x, sample, format, method), layer)
    chosen = [fold for _, fold in sorted(chain(*(part.items() for part in ranks().gather(folds))))]
    by_reader = {reader: fold for fold in chosen for reader in fold.link.readers}
    return ObservedLayer(layer, wiring, inputs, by_reader, folded_tensors(layer, chosen), rotation)


def _sampled_rows(
    layer: Layer, link: Link, number: int, readers: list[str], row_weights: Mapping[str, Tensor]
) -> list[Tensor]:
    """Return evenly spaced rows of each reader's weight, on the one rank that chooses the fold."""
    is_in_expert = layer.is_routed(link.producer)
    is_turn = number % ranks().count == ranks().index
    is_chooser = layer.owns(f"{link.producer}.weight") if is_in_expert else is_turn
    rows = sum(layer.shape(f"{name}.weight")[0] for name in readers)
    stride = max(1, rows // SAMPLE_WEIGHT_ROWS) | 1
    if row_weights:
        mean_weight = torch.cat([row_weights[name] for name in readers]).mean().clamp(min=1e-30)

    def sampled(name: str) -> Tensor:
        weight = layer.tensor(f"{name}.weight")[::stride]
        return (
            weight * (row_weights[name] / mean_weight)[::stride] if row_weights else weight.clone()
        )

    found = {name: sampled(name) for name in readers if layer.owns(f"{name}.weight")}
    if not is_in_expert and any(map(layer.is_routed, readers)):
        found = {name: part[name] for part in ranks().gather(found) for name in part}
    return [found[name] for name in readers if name in found] if is_chooser else []


def fold_error(layer: Layer, tensors: Mapping[str, Tensor], probe: Batch) -> float:
    """Return the relative change that the folded `tensors` cause in the layer's residual update.

    All ranks must call this together.
    """
    if not tensors:
        return 0.0
    layer_fp32, probe = layer.in_float32(), replace(probe, hidden=probe.hidden.float())
    before, after = (
        variant.run(HiddenStates([probe])).batches[0].hidden.to(layer.device) - probe.hidden
        for variant in (layer_fp32, layer_fp32.with_overlay(Overlay(tensors)))
    )
    errors = (after - before).norm(dim=-1) / before.norm(dim=-1).clamp(min=1e-30)
    # Use a quantile, because casting a router's folded weights may flip a near tie between experts.
    return errors.quantile(0.9).item()
