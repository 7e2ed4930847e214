"""The one loop over a model's layers, which calibration, the search and every check run on.

1. `StreamedModel.embed` turns tokens into the first layer's hidden states, and records the mask
   and positions that the model gives each layer.
2. `each_layer` reads a layer from the files, and prefetches the next. An overlay puts quantized
   weights and activation quantization in place of the source's.
3. `Layer.run` advances the hidden states, and passes each matrix product through a `LayerHook`.
4. The layer's weights are dropped, so memory doesn't grow with depth.
"""

from collections import deque
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from quant_pipeline.devices.copies import to_host
from quant_pipeline.fs.background import Background
from quant_pipeline.process.progress import track
from quant_pipeline.runtime.layer import HiddenStates, Layer, Overlays
from quant_pipeline.runtime.memory import return_free_pages
from quant_pipeline.runtime.ranks import ranks
from quant_pipeline.runtime.streaming import StreamedModel

# After a layer smaller than this many bytes, too little is freed to be worth trimming the heap.
WORTH_TRIMMING = 1 << 25


def each_layer(
    model: StreamedModel, title: str, overlays: Overlays | None = None, part: slice = slice(None)
) -> Iterator[Layer]:
    indices = range(model.inventory.layer_count)[part]
    tracked = track(indices, title, unit="layers", earlier=indices.start if indices.step > 0 else 0)
    with Background() as reader:
        for index in tracked if ranks().is_first else indices:
            overlay = overlays(index) if overlays else None
            with model.layer(index, overlay) as layer:
                # The next layer's overlay most likely leaves the same kinds of weights to be read.
                replaced = overlay.tensors if overlay else ()
                roles = {x.role for x in layer.linears if x.weight not in replaced}
                del overlay, replaced
                if index + indices.step in indices and ranks().is_first:
                    following = model.layer_name(index + indices.step)
                    reader.submit(
                        partial(model.prefetch, f"{following}.", roles if overlays else None)
                    )
                size = layer.nbytes
                yield layer
            if size > WORTH_TRIMMING:
                return_free_pages()


@torch.no_grad()
def run_layers(
    model: StreamedModel, tokens: Tensor, overlays: Overlays | None = None, title: str = "Scoring"
) -> Iterator[HiddenStates]:
    """Yield the hidden states after each layer."""
    states = model.embed(tokens)
    for layer in each_layer(model, title, overlays):
        yield (states := layer.run(states))


def gather_hidden(states: HiddenStates) -> Tensor:
    """Gather all ranks' hidden states into one [sequence, token, hidden] tensor on the host."""
    by_rank = ranks().gather([to_host(batch.hidden) for batch in states.batches])
    return torch.cat([hidden for batches in by_rank for hidden in batches])


def run_model(
    model: StreamedModel, tokens: Tensor, overlays: Overlays | None = None, title: str = "Scoring"
) -> HiddenStates:
    """Return the last layer's hidden states, which are far smaller than the logits."""
    return deque(run_layers(model, tokens, overlays, title), maxlen=1).pop()
