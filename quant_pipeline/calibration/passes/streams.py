"""The hidden states that calibration carries from layer to layer."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Self

from torch import Tensor

from quant_pipeline.calibration.codes import Codes
from quant_pipeline.calibration.job import Job
from quant_pipeline.calibration.passes.chunks import solver_bytes
from quant_pipeline.checkpoint.names import ROW_PARALLEL
from quant_pipeline.runtime.layer import Batch, HiddenStates, Layer
from quant_pipeline.runtime.memory import home_for
from quant_pipeline.runtime.ranks import ranks

PROBE_TOKENS = 32
# Fitting routed experts holds this many tensors with a row for each token, by whether the method is
# sequential.
FOR_EXPERTS = {False: 2, True: 3}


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
    # The bytes of the tensors that fitting routed experts holds.
    for_experts: int = 0
    # For `max`: the gradient at each decoder layer's output, for each of the first batches.
    gradients: dict[int, list[Tensor]] = field(default_factory=dict)

    @classmethod
    def start(cls, job: Job, tokens: Tensor) -> Self:
        model, count = job.model, 1 + job.method.sequential
        embedded = model.embed(tokens[ranks().share(len(tokens))])
        size = sum(batch.hidden.nbytes for batch in embedded.batches)
        linears = model.inventory.linears.values()
        for_experts = (
            FOR_EXPERTS[job.method.sequential] * _experts_input(job) * embedded.token_count
        )
        # Reserve memory for the layer, its quantized copy and the solver. The experts' weights come
        # last, because a pass reads them only once. `embedded` is freed soon.
        reserve = count * _largest_layer(job) + max(solver_bytes(linears), for_experts)
        model.reserve = reserve
        reserve -= sum(
            batch.hidden.nbytes for batch in embedded.batches if batch.hidden.device == model.device
        )

        def stream() -> HiddenStates:
            home = home_for(size, model.device, max(reserve, 0))
            return embedded.map(lambda batch: replace(batch, hidden=home(batch.hidden)))

        (probe,) = model.embed(tokens[:1, :PROBE_TOKENS]).batches
        probe = replace(probe, hidden=probe.hidden.to(model.device))
        original, quantized = stream(), stream() if job.method.sequential else None
        return cls(original, quantized, probe, tokens.numel(), for_experts)

    def reserve_for(self, layer: Layer) -> int:
        """Return the bytes that fitting the layer needs, which cached activations must leave."""
        return max(solver_bytes(layer.linears), self.for_experts * bool(layer.experts))

    def advance_probe(self, layer: Layer) -> None:
        (batch,) = layer.with_experts_run(HiddenStates([self.probe]))
        self.probe = layer.advance(batch)

    def replay(self, layer: Layer, codes: Codes) -> None:
        """Advance past a layer that an interrupted run finished. This overwrites the layer's
        weights.
        """
        self.advance_probe(layer)
        for index, batch in enumerate(layer.with_experts_run(self.original)):
            self.original.overwrite(index, layer.advance(batch))
        if self.quantized:
            layer = layer.with_overlay(codes.overlay(layer.index, head=False), in_place=True)
            for index, batch in enumerate(layer.with_experts_run(self.quantized)):
                self.quantized.overwrite(index, layer.advance(batch))


def _experts_input(job: Job) -> int:
    """Return the bytes of one token at the input of the routed experts, or 0 if there are none."""
    inventory = job.model.inventory
    firsts = (linear for linear in inventory.linears.values() if linear.expert == 0)
    first = next((linear for linear in firsts if not linear.name.endswith(ROW_PARALLEL)), None)
    return first.columns * inventory.dtype.itemsize if first else 0


def _largest_layer(job: Job) -> int:
    """Return the bytes of the largest layer, without its routed experts."""
    weights: Counter[int] = Counter()
    for linear in job.model.inventory.linears.values():
        weights[linear.layer] += linear.rows * linear.columns * (linear.expert is None)
    return max(weights.values()) * job.model.inventory.dtype.itemsize
