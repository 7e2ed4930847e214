"""The hidden states that calibration carries from layer to layer."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Self

from torch import Tensor

from quant_pipeline.calibration.codes import Codes
from quant_pipeline.calibration.job import Job
from quant_pipeline.calibration.passes.chunks import solver_bytes
from quant_pipeline.runtime.layer import Batch, HiddenStates, Layer
from quant_pipeline.runtime.memory import home_for
from quant_pipeline.runtime.ranks import ranks

PROBE_TOKENS = 32


@dataclass
class Streams:
    """The hidden states of this rank's sequences. They are allocated once and updated in place."""

    original: HiddenStates
    # The hidden states of the quantized model. Only a sequential method needs them.
    quantized: HiddenStates | None
    # The original's hidden states for a few tokens, which are the same on every rank.
    probe: Batch
    # The number of calibration tokens on all ranks together.
    tokens: int
    # For `max`: the gradient at each decoder layer's output, for each of the first batches.
    gradients: dict[int, list[Tensor]] = field(default_factory=dict)

    @classmethod
    def start(cls, job: Job, tokens: Tensor) -> Self:
        model, count = job.model, 1 + job.method.sequential
        embedded = model.embed(tokens[ranks().share(len(tokens))])
        size = sum(batch.hidden.nbytes for batch in embedded.batches)
        # Reserve memory for the layer, its quantized copy and the solver. `embedded` is freed soon.
        reserve = count * _largest_layer(job) + solver_bytes(model.inventory.linears.values())
        reserve -= sum(
            batch.hidden.nbytes for batch in embedded.batches if batch.hidden.device == model.device
        )

        def stream() -> HiddenStates:
            home = home_for(size, model.device, max(reserve, 0))
            return embedded.map(lambda batch: replace(batch, hidden=home(batch.hidden)))

        (probe,) = model.embed(tokens[:1, :PROBE_TOKENS]).batches
        probe = replace(probe, hidden=probe.hidden.to(model.device))
        return cls(stream(), stream() if job.method.sequential else None, probe, tokens.numel())

    def advance_probe(self, layer: Layer) -> None:
        self.probe = layer.advance(self.probe)

    def replay(self, layer: Layer, codes: Codes) -> None:
        """Advance past a layer that an interrupted run finished. This overwrites the layer's
        weights.
        """
        self.advance_probe(layer)
        for index, batch in enumerate(self.original):
            self.original.overwrite(index, layer.advance(batch))
        if self.quantized:
            layer = layer.with_overlay(codes.overlay(layer.index, head=False), in_place=True)
            for index, batch in enumerate(self.quantized):
                self.quantized.overwrite(index, layer.advance(batch))


def _largest_layer(job: Job) -> int:
    weights: Counter[int] = Counter()
    for linear in job.model.inventory.linears.values():
        weights[linear.layer] += linear.rows * linear.columns
    return max(weights.values()) * job.model.inventory.dtype.itemsize
