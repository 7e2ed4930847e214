"""A decoder layer of the original model, paired with its partly fitted quantized counterpart."""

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
    # The quantized layer, including every linear layer that has been fitted so far.
    layer: Layer
    # The forward pass of each batch in the original model, and in the quantized model.
    originals: list[PartialForward]
    forwards: list[PartialForward]
    quantized: HiddenStates
    fitted: dict[str, QuantizedWeight] = field(default_factory=dict)

    def batches(self) -> Iterator[int]:
        return (index for index, _ in enumerate(self.quantized))

    def adopt(self, weights: dict[str, QuantizedWeight]) -> None:
        """Put newly fitted weights into the quantized layer."""
        overlay = LayerCodes(weights).overlay(self.observed.rotation, self.layer.device)
        self.layer, self.fitted = self.layer.with_overlay(overlay), self.fitted | weights

    def in_original(self, index: int, keys: list[Key], writers: list[str] | None) -> list[Tensor]:
        return self._values(self.originals[index], self.observed.original, keys, writers)

    def in_quantized(self, index: int, keys: list[Key], writers: list[str] | None) -> list[Tensor]:
        return self._values(self.forwards[index], self.layer, keys, writers)

    def _values(
        self, forward: PartialForward, layer: Layer, keys: list[Key], writers: list[str] | None
    ) -> list[Tensor]:
        """Return the activations for `keys`, followed by the residual stream if `writers` is given.

        The stream is in float32, and is given at the layer's input and after each writer.
        """
        found = forward.values(layer, keys + [("output", name) for name in writers or ()])
        if writers is None:
            return found
        streams = [to_device(forward.batch.hidden, layer.device).float()]
        for y in found[len(keys) :]:
            streams.append(streams[-1].add(y, alpha=self.observed.wiring.writer_gain))
        return found[: len(keys)] + streams
