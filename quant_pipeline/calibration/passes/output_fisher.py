"""Estimate what an error in a linear layer's output costs the whole model, for `--method max`.

1. `output_gradients` runs the original model forward and backward, and keeps the gradient at each
   decoder layer's output.
2. When a decoder layer is calibrated, `output_fishers` backpropagates that gradient through it, and
   accumulates the gradient's covariance (the Fisher matrix) at each linear layer's output.

The gradients take far less memory than every layer's Fisher matrices would.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from quant_pipeline.calibration.solvers.two_sided import OutputFisher
from quant_pipeline.models.experts import SECOND
from quant_pipeline.models.inventory import Linear
from quant_pipeline.runtime.driver import each_layer, run_layers
from quant_pipeline.runtime.gradients import (
    backward,
    earlier_gradients,
    last_gradients,
    through_experts,
)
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

# A gradient is kept for every decoder layer, so this limit bounds memory and disk use.
MAX_TOKENS = 32768
# The Fisher matrix is block-diagonal, with blocks of at most about this many rows.
MAX_BLOCK_ROWS = 1536
# Gradients are heavy-tailed, so their norms are capped at these multiples of the median.
MAX_GRADIENT_NORM, MAX_SALIENCY = 2.0, 4.0


def sequences_with_gradients(model: StreamedModel, length: int) -> int:
    """Return how many of each rank's first sequences get gradients. It is a whole number of
    batches.
    """
    batch = model.batch_size(length)
    return batch * max(1, MAX_TOKENS // (batch * length * ranks().count))


def output_gradients(model: StreamedModel, tokens: Tensor, first: int) -> dict[int, list[Tensor]]:
    """Return each batch's gradient at the output of every decoder layer from `first` on."""
    rank_tokens = tokens[ranks().share(len(tokens))][
        : sequences_with_gradients(model, tokens.shape[1])
    ]
    outputs = [*run_layers(model, rank_tokens, title="Running the original")]
    gradients, kept = last_gradients(model, outputs.pop())[1], {}
    for layer in each_layer(model, "Finding gradients", part=slice(None, first, -1)):
        kept[layer.index] = set_aside(gradients)
        gradients = earlier_gradients(layer, outputs.pop(), gradients, LayerHook())
    return kept | {first: set_aside(gradients)}


def set_aside(gradients: list[Tensor]) -> list[Tensor]:
    """Move gradients to host memory or disk, to free the device for the solver."""
    return [home_for(gradient.nbytes, HOST)(gradient) for gradient in gradients]


def output_fishers(
    layer: Layer, matrices: list[list[Linear]], inputs: HiddenStates, gradients: list[Tensor]
) -> dict[str, OutputFisher]:
    """Return the Fisher matrix of each weight matrix, keyed by its first linear layer.

    Routed experts add their outputs together, so they share one, under the name of their module.
    """
    inputs = replace(inputs, batches=inputs.batches[: len(gradients)])
    tokens = sum(ranks().gather(inputs.token_count))
    fishers = {matrix[0].name: empty_fisher([matrix], [tokens], layer) for matrix in matrices}
    if layer.experts:
        down = [*layer.routed.products[SECOND][0]]
        fishers[layer.routed.name] = empty_fisher([down], [tokens], layer)

    def add_experts(gradient: Tensor) -> None:
        _add(fishers[layer.routed.name], gradient)

    def add(batch: Batch, gradient: Tensor) -> None:
        backward(layer, batch, gradient, hook := _Gradients())
        for matrix in matrices:
            parts = [hook.found.get(linear.name) for linear in matrix]
            # A linear layer gets no gradient if it only feeds a selection, as in sparse attention.
            if len(found := [part for part in parts if part is not None]) == len(parts):
                _add(fishers[matrix[0].name], torch.cat(found, 1))

    supplied = through_experts(layer, inputs, gradients, LayerHook(), add_experts)
    for index, batch in enumerate(supplied):
        add(batch, gradients[index])
    for fisher in fishers.values():
        ranks().sum_(fisher.blocks)
    return fishers


def empty_fisher(matrices: list[list[Linear]], tokens: list[int], layer: Layer) -> OutputFisher:
    sizes, device = [linear.rows for linear in matrices[0]], layer.device
    divisor = math.gcd(*sizes)
    counts = range(math.ceil(sum(sizes) / MAX_BLOCK_ROWS), divisor)
    count = next((n for n in counts if divisor % n == 0), divisor)
    parts = torch.arange(sum(sizes), device=device).split(sizes)
    rows = torch.cat([part.view(count, -1) for part in parts], 1)
    blocks = torch.zeros(len(matrices), *rows.shape, rows.shape[1], device=device)
    return OutputFisher(matrices, tokens, rows, blocks)


def _add(fisher: OutputFisher, gradient: Tensor) -> None:
    gradient = gradient.float().nan_to_num(0, 0, 0)
    sizes = gradient.norm(dim=1, keepdim=True)
    sizes = (sizes / sizes.median()).nan_to_num(1.0)
    # In theory a token's error costs its squared gradient norm. That is too noisy, so it is
    # softened.
    fisher.saliency.append(sizes.clamp(max=MAX_SALIENCY).sqrt())
    blocks = (gradient * (MAX_GRADIENT_NORM / sizes).clamp(max=1)).T[fisher.rows]
    fisher.blocks[0].baddbmm_(blocks, blocks.mT)


class _Gradients(LayerHook):
    """Records the [token, row] gradient at the output of each linear layer outside the experts."""

    def __init__(self) -> None:
        self.found: dict[str, Tensor] = {}

    def linear(self, fused: FusedLinears, x: Tensor, multiply: Transform) -> Tensor:
        y, found = multiply(x), self.found

        def note(gradient: Tensor) -> None:
            parts = gradient.flatten(0, -2).split([member.rows for member in fused], 1)
            found.update(zip((member.name for member in fused), parts, strict=True))

        if y.requires_grad:
            y.register_hook(note)
        return y
