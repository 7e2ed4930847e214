"""Run the checkpoint's forward pass, quantizing activations and the KV cache as it declares."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor

from quant_pipeline.formats.rounding import reach, round_inputs
from quant_pipeline.formats.scheme import FP8, Quantizer
from quant_pipeline.inspector.numbers import limits
from quant_pipeline.inspector.numbers.reader import LinearInputs
from quant_pipeline.inspector.numbers.simulation import (
    hidden_states,
    layer_overlay,
    read_layer,
    token_error,
)
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.runtime.driver import each_layer
from quant_pipeline.runtime.layer import HiddenStates, Overlay, ProbeHook
from quant_pipeline.runtime.lazy import LazyTensors
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding

RECALIBRATE = "Calibrate again, and check whether the layout multiplies or divides by the scale."


class ForwardPass(ProbeHook):
    def __init__(self, checkpoint: StoredCheckpoint, model: StreamedModel, tokens: Tensor) -> None:
        self.findings: list[Finding] = []
        # The root mean square of each quantized weight.
        self.sizes: dict[str, float] = {}
        # The last layer's output, or None if any layer's output was not finite.
        self.states: HiddenStates | None = None

        def overlays(index: int) -> Overlay:
            linears = read_layer(checkpoint, index, str(model.device))
            overlay = layer_overlay(checkpoint, index, linears, str(model.device))
            weights = {n: partial(self._measured, overlay.tensors, n) for n in overlay.tensors}
            inputs = {name: partial(self._input, name, linears[name]) for name in linears}
            return replace(overlay, tensors=LazyTensors(weights), inputs=dict(inputs))

        states = model.embed(tokens)
        for layer in each_layer(model, "Running the files", overlays):
            self._cache_scales = layer.overlay.cache_scales
            states = layer.run(states, self)
            if not hidden_states(states).isfinite().all():
                message = "This is the first layer whose output is NaN or infinite."
                self.findings.append(rules.FUNCTION_KEPT.error(layer.name, message))
                return
        self.states = states

    def attention(self, keys: Tensor, values: Tensor, attend: Callable[[], Tensor]) -> Tensor:
        for name, scales in self._cache_scales.items():
            for what, x, scale in zip(("keys", "values"), (keys, values), scales, strict=True):
                self._judge(name, "KV cache scale", what, x.transpose(1, 2).flatten(2), FP8, scale)
        return attend()

    def _measured(self, weights: Mapping[str, Tensor], name: str) -> Tensor:
        weight = weights[name]
        self.sizes[name.removesuffix(".weight")] = weight.square().mean().sqrt().item()
        return weight

    def _input(self, name: str, linear: LinearInputs, x: Tensor) -> Tensor:
        x, inputs, scale = linear.prepare(x), linear.scheme.inputs, linear.input_scale
        if inputs and scale is not None and linear.scheme.has_input_scale:
            self._judge(name, "input scale", "activations", x, inputs, scale)
        return round_inputs(x, inputs, scale)

    def _judge(
        self, name: str, label: str, what: str, x: Tensor, quantizer: Quantizer, scale: Tensor
    ) -> None:
        """Report a static scale that distorts or clips `x`: activations, keys or values."""
        x, scale = x.float().flatten(0, -2), scale.to(x.device)
        if not x.isfinite().all():
            return
        if (error := token_error(x, round_inputs(x, quantizer, scale))) > limits.INPUT_TOLERANCE:
            fault = f"quantization changes them by {error:.0%}"
        elif clipped := _clipping(x, reach(quantizer) * scale):
            unclipped = token_error(x, round_inputs(x, quantizer))
            if not clipped > limits.CLIPPING_FACTOR * unclipped:
                return
            fault = f"it clips them by {clipped:.0%}, but rounding explains only {unclipped:.0%}"
        else:
            return
        message = f"This layer's {label} doesn't fit its {what}: {fault}."
        self.findings.append(rules.PACKED_VALUES.error(name, message, RECALIBRATE))


def _clipping(x: Tensor, largest: Tensor) -> float:
    """Return the mean fraction of a token's norm that clipping at `largest` removes.

    The worst token is ignored, because any text may contain one outlier.
    """
    if len(x) < limits.ENOUGH_TOKENS:
        return 0.0
    shares = (x.abs() - largest).relu().norm(dim=-1) / x.norm(dim=-1).clamp(min=1e-20)
    return shares.sort().values[:-1].mean().item()
