"""Fitting a layer's linears in order, each to the inputs that it will really be given."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from quant_pipeline.calibration.codes import LayerCodes
from quant_pipeline.calibration.fitting import fit
from quant_pipeline.calibration.independent import split_by_format
from quant_pipeline.calibration.methods import Methods
from quant_pipeline.calibration.observed import ObservedLayer
from quant_pipeline.calibration.regression import regress
from quant_pipeline.formats import Format
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.inventory import Linear
from quant_pipeline.models.layer import (
    Batch,
    FusedLinears,
    HiddenStates,
    Layer,
    LayerHook,
    Transform,
)
from quant_pipeline.models.memory import has_room, keep
from quant_pipeline.models.streaming import Stop


class PartialForward(LayerHook):
    """Runs one batch as far as a given linear, without repeating the products of earlier runs."""

    def __init__(self, batch: Batch, writers: list[str], device: torch.device) -> None:
        self.batch, self.writers, self.device = batch, writers, device
        self.results: dict[object, Tensor] = {}
        self.stop_at: str | None = None
        self.attentions = 0
        self.reached: set[str] = set()

    def input_of(self, layer: Layer, linear: Linear) -> Tensor:
        self.stop_at, self.attentions, self.reached = linear.name, 0, set()
        with suppress(Stop):
            layer.call(self.batch, self)
        return self.results.pop(Stop)

    def finish(self, layer: Layer) -> Batch:
        self.stop_at, self.attentions, self.reached = None, 0, set()
        return layer.advance(self.batch, self)

    def linear(self, fused: FusedLinears, x: Tensor, multiply: Transform) -> Tensor:
        name = fused[0].name
        if name == self.stop_at:
            self.results[Stop] = keep(x.flatten(0, -2))
            raise Stop
        if name in self.reached:
            return multiply(x)
        self.reached.add(name)
        return self._once(name, lambda: multiply(x))

    def attention(self, keys: Tensor, values: Tensor, attend: Callable[[], Tensor]) -> Tensor:
        self.attentions += 1
        return self._once(self.attentions, attend)

    def _once(self, key: object, compute: Callable[[], Tensor]) -> Tensor:
        if key not in self.results:
            result = compute()
            # Computing it again is quicker than reading it back from disk.
            if key not in self.writers and not has_room(result.nbytes, result.device):
                return result
            self.results[key] = keep(result)
        return self.results[key].to(self.device, copy=True)


def fit_sequentially(
    observed: ObservedLayer,
    layer: Layer,
    original: HiddenStates,
    quantized: HiddenStates,
    formats: dict[str, Format],
    methods: Methods,
) -> tuple[dict[str, QuantizedWeight], HiddenStates]:
    """Fit the linears in `formats`, in order. `layer` is folded, and its experts are done."""
    writers = observed.wiring.writers
    forwards = [PartialForward(batch, writers, layer.device) for batch in quantized]
    fitted: dict[str, QuantizedWeight] = {}

    def drift(writer: str, index: int) -> tuple[Tensor, Tensor]:
        """How far the residual stream has strayed by this writer, and the original's after it."""
        want = original.batches[index].hidden.to(layer.device, torch.float32)
        have = quantized.batches[index].hidden.to(layer.device, torch.float32)
        written = {
            name: ys[index].to(layer.device) for name, ys in observed.observer.written.items()
        }
        for earlier in writers[: writers.index(writer)]:
            want = want + written[earlier]
            have = have + forwards[index].results[earlier].to(layer.device)
        return (want - have).flatten(0, -2), want + written[writer]

    for group in observed.groups():
        if not (split := split_by_format(group, formats)):
            continue
        inputs = [forward.input_of(layer, group[0]) for forward in forwards]
        for format, linears in split.items():
            method = methods(format)
            writes = len(linears) == 1 and linears[0].name in writers
            strayed = partial(drift, linears[0].name) if writes else None
            weight, hessian, amax = regress(
                observed, group[0], linears, inputs, strayed, format, method
            )
            weights = fit([linears], weight[None], hessian[None], amax, format, method)
            layer = layer.with_overlay(LayerCodes(weights).overlay(observed.rotation))
            fitted |= weights
    return fitted, HiddenStates([forward.finish(layer) for forward in forwards])
