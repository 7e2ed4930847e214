"""The blocking checks of the `calibrated_model` asset."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from quant_pipeline.calibration.codes import Codes, FittedLayer
from quant_pipeline.checkpoint.names import experts_name
from quant_pipeline.formats import SOURCE, e4m3
from quant_pipeline.formats.packing import scale_values
from quant_pipeline.formats.pins import HEAD
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import CalibrationFacts
from quant_pipeline.schema.findings import Finding

# A fold is exact except for casting the folded tensors back to 16 bits, which changes a layer's
# output by a few parts in a thousand. Missing one of the fold's readers changes it by tenths.
FOLD_TOLERANCE = 0.03
FEW_TOKENS = 32


@dataclass(frozen=True)
class CheckedLayer:
    """What the checks found in one layer's codes."""

    scales: list[Finding]
    coverage: list[Finding]
    # The name and the format of each linear layer that has codes.
    fitted: set[tuple[str, str]]


def check_layer(layer: FittedLayer) -> CheckedLayer:
    """Check a layer's codes in host memory, without using the device."""
    weights = [pair for candidate in layer.candidates for pair in sorted(candidate.items())]
    scales = [finding for pair in weights for finding in _check_scales(*pair)]
    scales += [
        rules.SCALES_FINITE.error(name, "A KV cache scale is zero, NaN or infinite.")
        for name, pair in layer.cache_scales.items()
        if not all(map(_is_positive, pair))
    ]
    coverage = [finding for pair in weights for finding in _check_parts(*pair)]
    return CheckedLayer(scales, coverage, {(name, weight.format.name) for name, weight in weights})


def check_calibration(
    codes: Codes, facts: CalibrationFacts, checked: Mapping[int, CheckedLayer] | None = None
) -> dict[str, list[Finding]]:
    """Run every check. The files of the layers in `checked` are not read again."""
    layers = [
        checked[index] if checked and index in checked else check_layer(codes.fitted(index))
        for index in range(codes.layer_count + bool(codes.spec.mtp))
    ]
    if head := codes.head():
        layers.append(check_layer(FittedLayer([{HEAD: head}], {}, {}, {}, {})))
    fitted = {pair for layer in layers for pair in layer.fitted}
    coverage = [] if codes.spec.data_free else list(_check_tokens(codes, facts["tokens"]))
    coverage += [finding for layer in layers for finding in layer.coverage]
    coverage += [
        rules.LAYERS_QUANTIZED.error(name, f"It is planned as {format}, but has no codes.")
        for plan in _candidate_plans(codes, fitted)
        for name, format in plan.items()
        if format != SOURCE and (name, format) not in fitted
    ]
    folds = [
        rules.FUNCTION_KEPT.error(
            layer,
            f"Folding changed its output by {error:.1%}.",
            "Use --no-fold, and report the architecture.",
        )
        for layer, error in facts["fold_error"].items()
        if not error <= FOLD_TOLERANCE
    ]
    return {
        "folding_kept_function": rules.summarized(folds),
        "scales_are_finite": rules.summarized(f for layer in layers for f in layer.scales),
        "every_layer_covered": rules.summarized(coverage),
    }


def _candidate_plans(codes: Codes, fitted: set[tuple[str, str]]) -> list[dict[str, str]]:
    """Return the plan, and also the higher-precision candidate if the search has not yet run."""
    spec = codes.spec
    plan = spec.plan() | codes.plan
    if spec.wider in (None, SOURCE) or plan != spec.plan():
        return [plan]
    candidate = dict.fromkeys(spec.searched, str(spec.wider))
    # A refit whose plan kept every layer in the base format has no higher-precision codes.
    return [plan] if fitted.isdisjoint(candidate.items()) else [plan, candidate]


def _check_tokens(codes: Codes, tokens: dict[str, int]) -> Iterator[Finding]:
    for name in codes.spec.linears:
        count = tokens.get(name, 0)
        if experts_name(name) and count < FEW_TOKENS:
            yield rules.EXPERT_COVERAGE.warning(
                name.rpartition(".")[0],
                f"It saw {count} calibration tokens, too few to calibrate it on its own "
                "inputs alone.",
            )
        elif count == 0 and codes.plan.get(name) != SOURCE:
            yield rules.LAYERS_QUANTIZED.error(
                name, "No calibration token reached it.", "Exclude it with --exclude."
            )


def _check_scales(name: str, weight: QuantizedWeight) -> Iterator[Finding]:
    for part in ("block_scales", "tensor_scale", "input_scale"):
        if (scale := getattr(weight, part)) is not None and not _is_positive(scale):
            yield rules.SCALES_FINITE.error(f"{name}: {part}", "It is zero, NaN or infinite.")
    # Every nibble is a number, and codes with a NaN among them are never packed.
    if weight.codes.is_floating_point() and e4m3.has_nan(weight.codes):
        yield rules.SCALES_FINITE.error(name, "Some of its codes are NaN.")


def _is_positive(scales: Tensor) -> bool:
    """Return whether all of the scales, packed or not, are finite and positive."""
    if scales.dtype.itemsize == 1:
        # As bytes, zero is the smallest, and NaN, infinity and negative values are the largest.
        ends = torch.stack(scales.view(torch.uint8).aminmax()).view(scales.dtype)
        scales = ends.float() if ends.is_floating_point() else scale_values(ends)
    lowest, highest = scales.aminmax()
    return lowest.item() > 0 and highest.item() < torch.inf


def _check_parts(name: str, weight: QuantizedWeight) -> Iterator[Finding]:
    needed = {
        "block_scales": weight.format.weights.scale_type is not None,
        "tensor_scale": weight.format.weights.global_scale,
        "input_scale": weight.format.has_input_scale,
    }
    rule = rules.EXPERT_COVERAGE if experts_name(name) else rules.LAYERS_QUANTIZED
    for part in (part for part in needed if needed[part] and getattr(weight, part) is None):
        yield rule.error(f"{name}: {part}", f"It is missing, and {weight.format.name} needs it.")
