"""Check that the exported files hold and compute exactly what the calibrated model does.

The files are checked a part at a time as they are written, so they are read from the page cache.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from quant_pipeline.calibration.codes import Codes, LayerCodes
from quant_pipeline.calibration.stacks import in_stacks, stacked
from quant_pipeline.checkpoint.files import TensorInfo, read_tensor
from quant_pipeline.engines.contract import scheme_in, with_other_inputs
from quant_pipeline.formats import SOURCE, Format
from quant_pipeline.formats.rounding import floor_power_of_two
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.inspector.files.all_rules import is_decodable
from quant_pipeline.inspector.numbers.reader import DecodedLinear, read_linears
from quant_pipeline.inspector.numbers.simulation import (
    hidden_states,
    layer_overlay,
    probe_tokens,
    token_error,
)
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.models.decoding import read_plain
from quant_pipeline.runtime.driver import each_layer
from quant_pipeline.runtime.evaluation import compare
from quant_pipeline.runtime.layer import HiddenStates, Layer, Overlay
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

Headers = dict[str, TensorInfo]


@dataclass(frozen=True)
class Written:
    """A part of an export that is on the disk. The decoder layers come first, in order."""

    # A decoder or MTP layer's codes, or None for tensors that were copied from the source.
    codes: LayerCodes | None
    # Where the part's tensors are, for each layout's folder.
    headers: dict[Path, Headers]


@dataclass
class _Files:
    """What is known so far of one layout's files."""

    # The configs, without any tensors.
    checkpoint: StoredCheckpoint
    findings: list[Finding] = field(default_factory=list)
    is_decodable: bool = True
    # The latest layer's output, from the calibrated model's input.
    output: HiddenStates | None = None
    # The model as this layout runs it, if it quantizes activations differently from the plan.
    as_served: HiddenStates | None = None
    # The calibrated values of tensors that folding changed, but that their layer's part lacked.
    awaited: dict[str, Tensor] = field(default_factory=dict)

    def error(self, rule: rules.Rule, subject: str, message: str) -> None:
        message = f"{message} (In the {self.checkpoint.declared.layout} layout.)"
        self.findings.append(rule.error(subject, message, EXPORT_AGAIN))


@torch.no_grad()
def compare_with_plan(
    model: StreamedModel, codes: Codes, parts: Iterator[Written]
) -> list[Finding]:
    """Compare each layout with the calibrated model: tensors, layer outputs and logits."""
    tokens = probe_tokens(model, PROBE_LENGTH)
    states, part = model.embed(tokens), next(parts)
    layouts = {folder: _Files(StoredCheckpoint(folder, {})) for folder in part.headers}
    for files in layouts.values():
        if with_other_inputs(files.checkpoint.declared.layout, codes.plan.values()):
            files.as_served = states

    def overlays(_: int) -> Overlay:
        assert part.codes
        return part.codes.overlay(codes.spec.rotate, model.device)

    for fitted in each_layer(model, "Writing and checking", overlays):
        with fitted:  # Free the layer before the next one is packed.
            assert part.codes
            # Each layer gets the calibrated model's input, so a fault is reported only at its own
            # layer.
            expected = fitted.run(states)
            for folder, files in layouts.items():
                if files.is_decodable:
                    headers = part.headers[folder]
                    _compare_layer(model, files, headers, part.codes, fitted, states, expected)
        states, part = expected, next(parts, Written(None, {}))
    while part.headers:
        for folder, files in layouts.items():
            if part.codes:
                _compare_mtp(files, part.headers[folder], part.codes, model.device)
            else:
                _compare_copied(model, files, part.headers[folder])
        part = next(parts, Written(None, {}))
    for files in (files for files in layouts.values() if files.is_decodable):
        _compare_logits(model, codes, files, tokens, states)
    return [finding for files in layouts.values() for finding in files.findings]


def departures(checkpoint: StoredCheckpoint, formats: Mapping[str, Format]) -> Iterator[Finding]:
    """Report each linear layer that is not stored in its planned format."""
    stored = {name: scheme for name, (_, scheme) in checkpoint.known.items()}
    for name in {**formats, **stored}:
        planned, found = formats.get(name), stored.get(name)
        if not (
            planned and found and scheme_in(checkpoint.declared.layout, planned).is_like(found)
        ):
            in_plan, in_files = (scheme.name if scheme else SOURCE for scheme in (planned, found))
            yield rules.LAYERS_QUANTIZED.error(
                name, f"The plan has {in_plan}, the files {in_files}."
            )


def undecodable(folder: Path) -> Finding:
    return rules.PACKED_VALUES.error(folder.name, "The files can't be decoded as planned.", "")


def _compare_layer(
    model: StreamedModel,
    files: _Files,
    headers: Headers,
    planned: LayerCodes,
    fitted: Layer,
    states: HiddenStates,
    expected: HiddenStates,
) -> None:
    head = model.inventory.head.name
    weights = planned.weights | ({head: planned.head} if planned.head else {})
    # Tensors that the export only copies, such as norms, are written after all of the layers. The
    # source's stand in for them here, and `_compare_copied` then shows that they are the same.
    replaced = {model.inventory.linears[name].source for name in planned.weights}
    awaited = (fitted.views.keys() & model.headers.keys()) - replaced - headers.keys()
    checkpoint = files.checkpoint.part({name: model.headers[name] for name in awaited} | headers)
    formats = {name: weight.format for name, weight in weights.items()}
    if not is_decodable(checkpoint) or any(departures(checkpoint, formats)):
        files.findings.append(undecodable(checkpoint.folder))
        files.is_decodable = False
        return

    linears: dict[str, DecodedLinear] = {}
    for names in in_stacks(weights, model.device):
        stack = stacked([weights[name] for name in names], model.device)
        linears |= _compare_stack(files, checkpoint, names, stack)
    plain = {n: info for n, info in headers.items() if n.removesuffix(".weight") not in linears}
    stored = {name: read_tensor(plain[name]) for name in plain if name in fitted.views}
    for name, tensor in stored.items():
        calibrated = fitted.tensor(name).cpu()
        _compare_tensor(
            files, name, fitted.views[name].oriented(tensor, calibrated.shape), calibrated
        )
    _compare_copied(model, files, {name: plain[name] for name in plain.keys() - stored.keys()})
    # A changed expert may be stored in a 3-D tensor, under that tensor's name.
    sources = {linear.weight: linear.source for linear in fitted.linears}
    for name in awaited & {sources.get(name, name) for name in planned.tensors}:
        files.awaited[name] = fitted.tensor(name).to("cpu", copy=True)

    other_head = linears.pop(head).weight if planned.head else torch.empty(0)
    if files.as_served:
        files.as_served = _run_files(checkpoint, fitted, linears, stored, files.as_served)
    # A layout may quantize activations differently. That is no fault, and is measured above.
    as_planned = {
        id(linear): replace(linear, scheme=replace(linear.scheme, inputs=formats[name].inputs))
        for name, linear in linears.items()
    }
    linears = {name: as_planned[id(linear)] for name, linear in linears.items()}
    output = _run_files(checkpoint, fitted, linears, stored, states)
    if (error := token_error(hidden_states(expected), hidden_states(output))) > LAYER_TOLERANCE:
        message = f"From the files, its output is {error:.1%} off the calibrated model's."
        files.error(rules.FUNCTION_KEPT, fitted.name, message)
    files.output = replace(output, head=expected.head)
    if expected.head and other_head.shape == expected.head.weight.shape:
        files.output = replace(output, head=expected.head._replace(weight=other_head))


def _compare_mtp(
    files: _Files, headers: Headers, planned: LayerCodes, device: torch.device
) -> None:
    checkpoint, weights = files.checkpoint.part(headers), planned.weights
    formats = {name: weight.format for name, weight in weights.items()}
    if not is_decodable(checkpoint) or any(departures(checkpoint, formats)):
        files.findings.append(undecodable(checkpoint.folder))
        return
    for names in in_stacks(weights, device):
        _compare_stack(files, checkpoint, names, stacked([weights[name] for name in names], device))


def _compare_stack(
    files: _Files, checkpoint: StoredCheckpoint, names: list[str], stack: QuantizedWeight
) -> dict[str, DecodedLinear]:
    """Compare the files with a stack of calibrated weights, and return their linear layers.

    Only one that differs keeps its weight, because a whole layer's in float32 may not fit.
    """
    weight, decoded = read_linears(checkpoint, names, str(stack.codes.device))
    agrees = _agreeing(stack, weight)
    input_scales = [None] * len(names) if stack.input_scale is None else stack.input_scale.tolist()
    linears, distinct, empty = {}, dict[object, DecodedLinear](), torch.empty(0)
    for name, linear, is_same, calibrated in zip(names, decoded, agrees, input_scales, strict=True):
        stored = None if linear.input_scale is None else linear.input_scale.item()
        if stored is not None and stored != calibrated:
            files.error(rules.PACKED_VALUES, name, "Its input scale is not the calibrated one.")
        if is_same:
            # Experts that share one object have their inputs quantized together.
            inputs = linear.scheme, stored, linear.rotation, id(linear.pre_quant_scale)
            linears[name] = distinct.setdefault(inputs, replace(linear, weight=empty))
        else:
            message = "It dequantizes to other weights than the calibrated model's."
            files.error(rules.PACKED_VALUES, name, message)
            linears[name] = replace(linear, weight=linear.weight.to("cpu", copy=True))
    return linears


def _agreeing(stack: QuantizedWeight, stored: Tensor) -> list[bool]:
    """Return whether each matrix of the stack dequantizes to the stored one."""
    reference, scales = stack.dequantize(), stack.tensor_scale
    if torch.equal(reference, stored) or reference.shape != stored.shape:
        return [reference.shape == stored.shape] * len(reference)
    # compressed-tensors stores the global scale's reciprocal. That can change the last bit if the
    # scale is not a power of two, as a pre-quantized source's may not be.
    scales = torch.ones(len(stored)) if scales is None else scales
    allowed = (LAST_BITS * (scales != floor_power_of_two(scales))).to(stored.device)
    is_close = reference.sub_(stored).abs_() <= stored.abs().mul_(allowed[:, None, None])
    return (is_close & stored.isfinite()).flatten(1).all(1).tolist()


def _run_files(
    checkpoint: StoredCheckpoint,
    layer: Layer,
    linears: dict[str, DecodedLinear],
    plain: dict[str, Tensor],
    states: HiddenStates,
) -> HiddenStates:
    """Run the layer as the files define it. A weight that proved equal is not loaded again."""
    tensors = {name: plain[name] for name in plain if plain[name].shape == layer.shape(name)}
    for name, linear in linears.items():
        if linear.weight.numel() and linear.weight.shape == layer.shape(f"{name}.weight"):
            tensors[f"{name}.weight"] = linear.weight
    overlay = replace(layer_overlay(checkpoint, layer.index, linears), tensors=tensors)
    with replace(layer, overlay=Overlay()).with_overlay(overlay) as stored:
        return stored.run(states)


def _compare_copied(model: StreamedModel, files: _Files, headers: Headers) -> None:
    for name in (name for name in sorted(headers) if name in model.headers):
        stored = read_tensor(headers[name])
        if (expected := files.awaited.pop(name, None)) is None:
            _compare_tensor(files, name, stored, read_plain(model.headers[name]))
        else:
            oriented = model.inventory.views[name].oriented(stored, expected.shape)
            _compare_tensor(files, name, oriented, expected)


def _compare_tensor(files: _Files, name: str, stored: Tensor, expected: Tensor) -> None:
    if not _same(stored.to(expected.dtype), expected):
        files.error(rules.PACKED_VALUES, name, "Its values differ from the calibrated model's.")


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (torch.equal(a, b) or bool(a.isclose(b, 0, 0, True).all()))


def _compare_logits(
    model: StreamedModel, codes: Codes, files: _Files, tokens: Tensor, planned: HiddenStates
) -> None:
    def divergence(states: HiddenStates) -> float:
        return compare(model.log_probabilities(planned), model.log_probabilities(states), tokens).kl

    assert files.output
    if not (kl := divergence(files.output)) <= KL_TOLERANCE:
        message = f"From the files, they are at KL {kl:.3g} from the calibrated model's."
        files.error(rules.FUNCTION_KEPT, "logits", message)
    layout = files.checkpoint.declared.layout
    if files.as_served and (format := with_other_inputs(layout, codes.plan.values())):
        inputs = scheme_in(layout, format).inputs
        kl = divergence(replace(files.as_served, head=planned.head))
        message = (
            f"This layout runs {format.name} weights on "
            f"{inputs.name.upper() if inputs else 'plain'} inputs. On {tokens.numel()} probe "
            f"tokens, that puts it at KL {kl:.3g} from the plan. The load test measures both "
            "against the original."
        )
        files.findings.append(rules.FUNCTION_KEPT.info(layout, message))
