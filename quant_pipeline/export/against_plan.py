"""Check that the exported files hold and compute exactly what the calibrated model does."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from quant_pipeline.calibration.codes import Codes, dequantized
from quant_pipeline.checkpoint.files import read_tensor
from quant_pipeline.engines.contract import scheme_in, with_other_inputs
from quant_pipeline.formats import Format
from quant_pipeline.formats.rounding import floor_power_of_two
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.inspector.numbers.reader import DecodedLinear, read_linear
from quant_pipeline.inspector.numbers.simulation import (
    hidden_states,
    layer_overlay,
    probe_tokens,
    token_error,
)
from quant_pipeline.inspector.stored import StoredCheckpoint, decoder_layer
from quant_pipeline.models.decoding import read_plain
from quant_pipeline.runtime.driver import each_layer, run_model
from quant_pipeline.runtime.evaluation import compare
from quant_pipeline.runtime.layer import HiddenStates, Layer, Overlay
from quant_pipeline.runtime.lazy import LazyTensors, merged
from quant_pipeline.runtime.reference import Reference
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding

PROBE_LENGTH = 32
# The export never quantizes, so the files and the calibrated model do the same arithmetic. These
# tolerances allow only for kernels whose summation order is not fixed.
LAYER_TOLERANCE = 1e-2
KL_TOLERANCE = 1e-3
LAST_BITS = 2.0**-21
EXPORT_AGAIN = "This is a fault in the export. Please report it, with the model's config."


@torch.no_grad()
def compare_with_plan(
    model: StreamedModel, codes: Codes, checkpoints: list[StoredCheckpoint]
) -> list[Finding]:
    """Compare each checkpoint with the calibrated model: tensors, layer outputs and logits."""
    tokens, device = probe_tokens(model, PROBE_LENGTH), str(model.device)
    findings = [
        f for checkpoint in checkpoints for f in _compare_unquantized(model, checkpoint, None)
    ]
    states = model.embed(tokens)
    outputs: list[HiddenStates] = []
    read_codes = lru_cache(1)(codes.layer)
    # The current layer's linear layers in each checkpoint. Only a mismatch keeps its weight.
    decoded: list[dict[str, DecodedLinear]] = [{} for _ in checkpoints]

    def compared(name: str, calibrated: QuantizedWeight) -> Tensor:
        """Dequantize a matrix as the layer loads it, and compare the files with it meanwhile."""
        reference = dequantized(calibrated, model.device)
        for checkpoint, linears in zip(checkpoints, decoded, strict=True):
            linear = read_linear(checkpoint, name, device)
            findings.extend(
                faults := [*_compare_linear(checkpoint, name, linear, reference, calibrated)]
            )
            # A layout may quantize activations differently. That is no fault, and is measured
            # below.
            linear = replace(linear, scheme=replace(linear.scheme, inputs=calibrated.format.inputs))
            linears[name] = (
                replace(linear, weight=linear.weight.cpu()) if faults else _without_weight(linear)
            )
        return reference

    def overlays(index: int) -> Overlay:
        planned = read_codes(index)
        weights = {f"{n}.weight": partial(compared, n, w) for n, w in planned.weights.items()}
        overlay = planned.overlay(codes.spec.rotate, model.device)
        return replace(overlay, tensors=merged(planned.tensors, LazyTensors(weights)))

    for fitted in each_layer(model, "Checking the files", overlays):
        planned = read_codes(fitted.index)
        # Each layer gets the calibrated model's input, so a fault is reported only at its own
        # layer.
        expected, outputs = fitted.run(states), []
        for checkpoint, linears in zip(checkpoints, decoded, strict=True):
            findings += _compare_unquantized(model, checkpoint, fitted)
            outputs.append(_run_files(checkpoint, fitted, linears, states))
            linears.clear()
            error = token_error(hidden_states(expected), hidden_states(outputs[-1]))
            if error > LAYER_TOLERANCE:
                message = f"From the files, its output is {error:.1%} off the calibrated model's."
                findings.append(_error(rules.FUNCTION_KEPT, checkpoint, fitted.name, message))
        states = expected
    for checkpoint, output in zip(checkpoints, outputs, strict=True):
        if planned.head and states.head:
            name = model.inventory.head.name
            linear = read_linear(checkpoint, name, device)
            reference_head = states.head.weight, planned.head
            findings += _compare_linear(checkpoint, name, linear, *reference_head)
            output = replace(output, head=states.head._replace(weight=linear.weight))
        kl = compare(model.log_probabilities(states), model.log_probabilities(output), tokens).kl
        if not kl <= KL_TOLERANCE:
            message = f"From the files, they are at KL {kl:.3g} from the calibrated model's."
            findings.append(_error(rules.FUNCTION_KEPT, checkpoint, "logits", message))
        if format := with_other_inputs(checkpoint.declared.layout, codes.plan.values()):
            findings.append(
                _measure_layout_activations(model, codes, checkpoint, format, tokens, states)
            )
    return findings


def _run_files(
    checkpoint: StoredCheckpoint,
    layer: Layer,
    linears: dict[str, DecodedLinear],
    states: HiddenStates,
) -> HiddenStates:
    """Run the layer as the files define it. A weight that proved equal is not loaded again."""
    others = {
        f"{name}.weight": linear.weight for name, linear in linears.items() if linear.weight.numel()
    }
    plain = {
        name: read_tensor(checkpoint.headers[name])
        for name in layer.views.keys() & checkpoint.headers.keys()
        if name.removesuffix(".weight") not in linears
        and checkpoint.headers[name].shape == layer.tensor(name).shape
    }
    overlay = replace(layer_overlay(checkpoint, layer.index, linears), tensors=plain | others)
    with replace(layer, overlay=Overlay()).with_overlay(overlay) as stored:
        return stored.run(states)


def _without_weight(linear: DecodedLinear) -> DecodedLinear:
    """Drop the dequantized weight, because a whole layer's in float32 may not fit in memory."""
    return replace(linear, weight=torch.empty(0))


def _compare_linear(
    checkpoint: StoredCheckpoint,
    name: str,
    linear: DecodedLinear,
    weight: Tensor,
    codes: QuantizedWeight,
) -> Iterator[Finding]:
    weight, global_scale, input_scale = (
        weight.to(linear.weight.device),
        codes.tensor_scale,
        codes.input_scale,
    )
    # compressed-tensors stores the global scale's reciprocal. That can change the last bit if the
    # scale is not a power of two, as a pre-quantized source's may not be.
    is_inexact = global_scale is not None and global_scale != floor_power_of_two(global_scale)
    if not (
        torch.equal(weight, linear.weight)
        or (is_inexact and weight.allclose(linear.weight, LAST_BITS, 0))
    ):
        yield _error(
            rules.PACKED_VALUES,
            checkpoint,
            name,
            "It dequantizes to other weights than the calibrated model's.",
        )
    stored = linear.input_scale
    if stored is not None and (input_scale is None or input_scale != stored.cpu()):
        yield _error(
            rules.PACKED_VALUES, checkpoint, name, "Its input scale is not the calibrated one."
        )


def _compare_unquantized(
    model: StreamedModel, checkpoint: StoredCheckpoint, layer: Layer | None
) -> Iterator[Finding]:
    """Compare one layer's unquantized tensors or, given None, those outside the decoder layers."""
    if layer is None:
        names = [n for n in model.headers if not decoder_layer(n) or n not in model.inventory.views]
    else:
        names = list(layer.views)
    for name in names:
        if name not in checkpoint.headers or name.removesuffix(".weight") in checkpoint.known:
            continue
        stored = read_tensor(checkpoint.headers[name])
        expected = read_plain(model.headers[name]) if layer is None else layer.tensor(name).cpu()
        if layer:
            stored = layer.views[name].oriented(stored, expected.shape)
        if not _same(stored.to(expected.dtype), expected):
            yield _error(
                rules.PACKED_VALUES,
                checkpoint,
                name,
                "Its values differ from the calibrated model's.",
            )


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (torch.equal(a, b) or bool(a.isclose(b, 0, 0, True).all()))


def _measure_layout_activations(
    model: StreamedModel,
    codes: Codes,
    checkpoint: StoredCheckpoint,
    format: Format,
    tokens: Tensor,
    plan: HiddenStates,
) -> Finding:
    """Report the KL of a layout that quantizes activations differently from the plan."""

    def overlays(index: int) -> Overlay:
        """Use the files' activation quantization, with the calibrated weights that they equal."""
        names = (
            name for name in checkpoint.names_by_layer.get(index, ()) if name in checkpoint.known
        )
        linears = {
            name: _without_weight(read_linear(checkpoint, name, str(model.device)))
            for name in names
        }
        overlay = layer_overlay(checkpoint, index, linears)
        return replace(overlay, tensors=codes.overlay(index, head=False).tensors, head=plan.head)

    from_files, planned = Reference.run(model, tokens).qualities(
        run_model(model, tokens, overlays), plan
    )
    layout = checkpoint.declared.layout
    inputs = scheme_in(layout, format).inputs
    return rules.FUNCTION_KEPT.info(
        layout,
        f"This layout runs {format.name} weights on {inputs.name.upper() if inputs else 'plain'} "
        f"inputs. On {tokens.numel()} probe tokens, its KL from the original is "
        f"{from_files.kl:.3g}, where the plan's activation quantization gives {planned.kl:.3g}.",
    )


def _error(rule: rules.Rule, checkpoint: StoredCheckpoint, subject: str, message: str) -> Finding:
    return rule.error(
        subject, f"{message} (In the {checkpoint.declared.layout} layout.)", EXPORT_AGAIN
    )
