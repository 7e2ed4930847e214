"""Whether exported files hold, and compute, exactly what calibration measured."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from quant_pipeline import rules
from quant_pipeline.calibration.codes import Codes, LayerCodes
from quant_pipeline.checkpoint.files import read_tensor
from quant_pipeline.checks.numbers.reader import DecodedLinear
from quant_pipeline.checks.numbers.simulation import (
    hidden_states,
    layer_overlay,
    probe_tokens,
    read_layer,
    token_error,
)
from quant_pipeline.checks.stored import StoredCheckpoint, decoder_layer
from quant_pipeline.findings import Finding
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.evaluation import compare, run_model
from quant_pipeline.models.layer import HiddenStates, Layer, Overlay
from quant_pipeline.models.streaming import StreamedModel
from quant_pipeline.progress import track

PROBE_LENGTH = 32
# Export never rounds, so both runs do the same arithmetic. These allow only for kernels that
# sum in no fixed order.
LAYER_TOLERANCE = 1e-2
KL_TOLERANCE = 1e-3
EXPORT_AGAIN = "This is a fault in the export. Please report it, with the model's config."


@torch.no_grad()
def compare_with_plan(
    model: StreamedModel, codes: Codes, checkpoints: list[StoredCheckpoint]
) -> list[Finding]:
    tokens, device = probe_tokens(model, PROBE_LENGTH), str(model.device)
    findings = [f for one in checkpoints for f in _compare_unquantized(model, one, None)]
    states = model.embed(tokens)
    outputs: list[HiddenStates] = []
    for index in track(range(codes.layer_count), "Checking the files"):
        planned = codes.layer(index)
        with model.layer(index) as layer:
            overlay = planned.overlay(codes.recipe.rotate)
            with layer.with_overlay(overlay) as fitted:
                expected = fitted.run(states)
                # Each layer is given the plan's input, so a fault shows only where it lies.
                outputs = []
                for checkpoint in checkpoints:
                    linears = read_layer(checkpoint, index, device)
                    findings += _compare_linears(checkpoint, linears, planned, overlay)
                    findings += _compare_unquantized(model, checkpoint, fitted)
                    outputs.append(_run_files(checkpoint, layer, linears, planned, states))
                    error = token_error(hidden_states(expected), hidden_states(outputs[-1]))
                    if error > LAYER_TOLERANCE:
                        message = f"From the files, its output is {error:.1%} off the plan's."
                        findings.append(
                            _error(rules.FUNCTION_KEPT, checkpoint, layer.name, message)
                        )
        states = expected
    for checkpoint, output in zip(checkpoints, outputs, strict=True):
        kl = compare(model.log_probabilities(states), model.log_probabilities(output), tokens).kl
        if not kl <= KL_TOLERANCE:
            message = f"From the files, they are at KL {kl:.3g} from the plan's."
            findings.append(_error(rules.FUNCTION_KEPT, checkpoint, "logits", message))
        if _has_other_activations(checkpoint):
            findings.append(_measure_own_activations(model, codes, checkpoint, tokens, states))
    return findings


def _run_files(
    checkpoint: StoredCheckpoint,
    layer: Layer,
    linears: dict[str, DecodedLinear],
    planned: LayerCodes,
    states: HiddenStates,
) -> HiddenStates:
    if _has_other_activations(checkpoint):
        linears = {
            name: _with_planned_inputs(one, planned.weights[name]) for name, one in linears.items()
        }
    with layer.with_overlay(_whole_overlay(checkpoint, layer, linears)) as stored:
        return stored.run(states)


def _whole_overlay(
    checkpoint: StoredCheckpoint, layer: Layer, linears: dict[str, DecodedLinear]
) -> Overlay:
    """Every tensor of the layer comes from the files, so none of the source's shows through."""
    overlay = layer_overlay(checkpoint, layer.index, linears)
    plain = {
        name: read_tensor(checkpoint.headers[name])
        for name in layer.views.keys() & checkpoint.headers.keys() - overlay.tensors.keys()
        if checkpoint.headers[name].shape == layer.tensor(name).shape
    }
    return replace(overlay, tensors=plain | overlay.tensors)


def _compare_linears(
    checkpoint: StoredCheckpoint,
    linears: dict[str, DecodedLinear],
    planned: LayerCodes,
    overlay: Overlay,
) -> Iterator[Finding]:
    for name, linear in linears.items():
        weight = overlay.tensors[f"{name}.weight"].to(linear.weight.device)
        if not torch.equal(weight, linear.weight):
            yield _error(rules.PACKED_VALUES, checkpoint, name, "It decodes to other weights.")
        scale = planned.weights[name].input_scale
        if linear.input_scale is not None and (scale is None or scale != linear.input_scale.cpu()):
            yield _error(rules.PACKED_VALUES, checkpoint, name, "It has another input scale.")


def _compare_unquantized(
    model: StreamedModel, checkpoint: StoredCheckpoint, layer: Layer | None
) -> Iterator[Finding]:
    """The tensors of one fitted layer or, with None, all those that are outside the layers."""
    if layer is None:
        names = [n for n in model.headers if not decoder_layer(n) or n not in model.inventory.views]
    else:
        names = list(layer.views)
    for name in names:
        if name not in checkpoint.headers or name.removesuffix(".weight") in checkpoint.known:
            continue
        stored = read_tensor(checkpoint.headers[name])
        wanted = read_tensor(model.headers[name]) if layer is None else layer.tensor(name).cpu()
        if not _same(stored.to(wanted.dtype), wanted):
            yield _error(rules.PACKED_VALUES, checkpoint, name, "It holds other values.")


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (torch.equal(a, b) or bool(a.isclose(b, 0, 0, True).all()))


def _has_other_activations(checkpoint: StoredCheckpoint) -> bool:
    """ModelOpt's mxfp4 takes FP8 inputs, where the plan's takes mxfp4."""
    return any(s.is_mx and s.activations == "fp8_dynamic" for s in checkpoint.declared.schemes)


def _with_planned_inputs(linear: DecodedLinear, planned: QuantizedWeight) -> DecodedLinear:
    if not linear.scheme.is_mx:
        return linear
    return replace(linear, scheme=replace(linear.scheme, activations=planned.format.name))  # type: ignore[arg-type]


def _measure_own_activations(
    model: StreamedModel,
    codes: Codes,
    checkpoint: StoredCheckpoint,
    tokens: Tensor,
    plan: HiddenStates,
) -> Finding:
    def overlays(index: int) -> Overlay:
        overlay = layer_overlay(checkpoint, index, read_layer(checkpoint, index, str(model.device)))
        return replace(overlay, tensors=codes.layer(index).tensors | overlay.tensors)

    original = list(model.log_probabilities(run_model(model, tokens)))
    own, planned = (
        compare(original, model.log_probabilities(states), tokens).kl
        for states in (run_model(model, tokens, overlays), plan)
    )
    return rules.FUNCTION_KEPT.info(
        checkpoint.declared.layout,
        f"This layout runs mxfp4 weights on FP8 inputs. On {tokens.numel()} probe tokens, its KL "
        f"from the original is {own:.3g}, where the plan's mxfp4 inputs give {planned:.3g}.",
    )


def _error(rule: rules.Rule, checkpoint: StoredCheckpoint, subject: str, message: str) -> Finding:
    return rule.error(
        subject, f"{message} (In the {checkpoint.declared.layout} layout.)", EXPORT_AGAIN
    )
