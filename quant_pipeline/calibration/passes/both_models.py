"""One layer of the original beside the same one of the quantized model, as far as it is fitted."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from quant_pipeline.calibration.codes import LayerCodes
from quant_pipeline.calibration.passes.observed import ObservedLayer
from quant_pipeline.calibration.passes.partial_forward import Key, PartialForward
from quant_pipeline.devices.copies import to_device
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.runtime.layer import HiddenStates, Layer


@dataclass
class BothModels:
    observed: ObservedLayer
    # With all that has been fitted so far.
    layer: Layer
    originals: list[PartialForward]
    forwards: list[PartialForward]
    quantized: HiddenStates
    fitted: dict[str, QuantizedWeight] = field(default_factory=dict)

    def batches(self) -> Iterator[int]:
        return (index for index, _ in enumerate(self.quantized))

    def adopt(self, weights: dict[str, QuantizedWeight]) -> None:
        overlay = LayerCodes(weights).overlay(self.observed.rotation, self.layer.device)
        self.layer, self.fitted = self.layer.with_overlay(overlay), self.fitted | weights

    def original(self, index: int, keys: list[Key], writers: list[str] | None) -> list[Tensor]:
        return self._values(self.originals[index], self.observed.original, keys, writers)

    def ours(self, index: int, keys: list[Key], writers: list[str] | None) -> list[Tensor]:
        return self._values(self.forwards[index], self.layer, keys, writers)

    def _values(
        self, forward: PartialForward, layer: Layer, keys: list[Key], writers: list[str] | None
    ) -> list[Tensor]:
        """Those values, and then the float32 residual stream at first and after each writer."""
        found = forward.values(layer, keys + [("output", name) for name in writers or ()])
        if writers is None:
            return found
        streams = [to_device(forward.batch.hidden, layer.device).float()]
        for y in found[len(keys) :]:
            streams.append(streams[-1].add(y, alpha=self.observed.wiring.writer_gain))
        return found[: len(keys)] + streams
