"""What an error in a linear's outputs costs the whole model, for `--method max`.

1. `output_gradients` runs the original forward and back, and keeps a gradient after each layer.
2. When a layer's turn comes, `output_fishers` sends that gradient back through the layer, and
   sums its covariance at each linear's output.

Keeping gradients takes far less room than keeping every layer's covariances would.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from quant_pipeline.calibration.folding.folds import Fold
from quant_pipeline.calibration.solvers.gptq import damped
from quant_pipeline.models.inventory import Linear
from quant_pipeline.runtime.driver import each_layer, run_layers
from quant_pipeline.runtime.gradients import backward, earlier_gradients, last_gradients
from quant_pipeline.runtime.layer import (
    Batch,
    FusedLinears,
    HiddenStates,
    Layer,
    LayerHook,
    Transform,
)
from quant_pipeline.runtime.memory import HOST, home_for
from quant_pipeline.runtime.ranks import ranks
from quant_pipeline.runtime.streaming import StreamedModel

# A gradient waits for every layer, so this bounds memory and disk.
MOST_TOKENS = 32768
# Only rows within a block of about this many make up for each other's errors.
MOST_ROWS = 1536
# Gradients are heavy-tailed. These are multiples of the median token's size.
LOUDEST_GRADIENT, MOST_SALIENT = 2.0, 4.0
DAMPING = 4.0


@dataclass
class OutputFisher:
    """Of linears that are fitted as one matrix."""

    linears: list[Linear]
    tokens: int
    # [block, row]: the matrix's rows. A block has the same share of each linear, which puts a
    # neuron's gate beside its value, and a query beside its key.
    rows: Tensor
    # [block, row, row]
    blocks: Tensor
    # For each batch that had a gradient: what to multiply each token by, as a column.
    saliency: list[Tensor] = field(default_factory=list)

    def row_weights(self) -> dict[str, Tensor]:
        """By linear: what to multiply each row's error by, as a column."""
        sizes = self.blocks.diagonal(dim1=1, dim2=2).flatten()[self.rows.flatten().argsort()].sqrt()
        parts = sizes[:, None].split([one.rows for one in self.linears])
        return {one.name: part for one, part in zip(self.linears, parts, strict=True)}

    def after(self, folds: Iterable[Fold]) -> "OutputFisher":
        """Damped, for outputs that these folds have divided by their scales."""
        scales = {fold.link.producer: fold.scale for fold in folds}
        parts = [scales.get(one.name, self.blocks.new_ones(one.rows)) for one in self.linears]
        own, scarcity = torch.cat(parts)[self.rows], self.rows.shape[1] / self.tokens
        blocks = self.blocks * own[:, None] * own[..., None]
        return replace(self, blocks=damped(blocks, DAMPING * scarcity))


def sequences_with_gradients(model: StreamedModel, length: int) -> int:
    """Of each rank's first ones, in whole batches."""
    batch = model.batch_size(length)
    return batch * max(1, MOST_TOKENS // (batch * length * ranks().count))


def output_gradients(model: StreamedModel, tokens: Tensor, first: int) -> dict[int, list[Tensor]]:
    """For each layer from `first` on, the gradient of each batch at its output."""
    own = tokens[ranks().share(len(tokens))][: sequences_with_gradients(model, tokens.shape[1])]
    outputs = [*run_layers(model, own, title="Running the original")]
    gradients, kept = last_gradients(model, outputs.pop())[1], {}
    for layer in each_layer(model, "Finding gradients", part=slice(None, first, -1)):
        kept[layer.index] = set_aside(gradients)
        gradients = earlier_gradients(layer, outputs.pop(), gradients, LayerHook())
    return kept | {first: set_aside(gradients)}


def set_aside(gradients: list[Tensor]) -> list[Tensor]:
    """Off the device, which the solver needs."""
    return [home_for(one.nbytes, HOST)(one) for one in gradients]


def output_fishers(
    layer: Layer, matrices: list[list[Linear]], inputs: HiddenStates, gradients: list[Tensor]
) -> dict[str, OutputFisher]:
    """By each matrix's first linear."""
    inputs = replace(inputs, batches=inputs.batches[: len(gradients)])
    tokens = sum(ranks().gather(inputs.token_count))
    fishers = {matrix[0].name: _empty(matrix, tokens, layer.device) for matrix in matrices}

    def add(batch: Batch, gradient: Tensor) -> None:
        backward(layer, batch, gradient, hook := _Gradients())
        for matrix in matrices:
            own = [hook.found.get(one.name) for one in matrix]
            # A linear may feed only a choice, such as a sparse attention's, and get no gradient.
            if len(found := [one for one in own if one is not None]) == len(own):
                _add(fishers[matrix[0].name], torch.cat(found, 1).float().nan_to_num(0, 0, 0))

    for index, batch in enumerate(inputs):
        add(batch, gradients[index])
    for fisher in fishers.values():
        ranks().sum_(fisher.blocks)
    return fishers


def _empty(matrix: list[Linear], tokens: int, device: torch.device) -> OutputFisher:
    sizes = [linear.rows for linear in matrix]
    most = math.gcd(*sizes)
    counts = range(math.ceil(sum(sizes) / MOST_ROWS), most)
    count = next((one for one in counts if most % one == 0), most)
    parts = torch.arange(sum(sizes), device=device).split(sizes)
    rows = torch.cat([part.view(count, -1) for part in parts], 1)
    return OutputFisher(
        matrix, tokens, rows, torch.zeros(*rows.shape, rows.shape[1], device=device)
    )


def _add(fisher: OutputFisher, gradient: Tensor) -> None:
    sizes = gradient.norm(dim=1, keepdim=True)
    sizes = (sizes / sizes.median()).nan_to_num(1.0)
    # A token's error costs the square of its size. That is too noisy to follow all the way.
    fisher.saliency.append(sizes.clamp(max=MOST_SALIENT).sqrt())
    blocks = (gradient * (LOUDEST_GRADIENT / sizes).clamp(max=1)).T[fisher.rows]
    fisher.blocks.baddbmm_(blocks, blocks.mT)


class _Gradients(LayerHook):
    """The [token, row] gradient at the output of each linear outside the experts."""

    def __init__(self) -> None:
        self.found: dict[str, Tensor] = {}

    def linear(self, fused: FusedLinears, x: Tensor, multiply: Transform) -> Tensor:
        y, found = multiply(x), self.found

        def note(gradient: Tensor) -> None:
            parts = gradient.flatten(0, -2).split([one.rows for one in fused], 1)
            found.update(zip((one.name for one in fused), parts, strict=True))

        if fused[0].expert is None and y.requires_grad:
            y.register_hook(note)
        return y
