"""The blocking checks of the `calibrated_model` asset."""

from collections.abc import Iterator

from quant_pipeline.calibration.codes import Codes, on_device
from quant_pipeline.checkpoint.names import experts_name
from quant_pipeline.formats import SOURCE, e4m3
from quant_pipeline.formats.pins import HEAD
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import CalibrationFacts
from quant_pipeline.schema.findings import Finding

# A fold is exact except for casting the folded tensors back to 16 bits, which changes a layer's
# output by a few parts in a thousand. Missing one of the fold's readers changes it by tenths.
FOLD_TOLERANCE = 0.03
FEW_TOKENS = 32


def check_calibration(codes: Codes, facts: CalibrationFacts) -> dict[str, list[Finding]]:
    scales: list[Finding] = []
    coverage = [] if codes.spec.data_free else list(_check_tokens(codes, facts["tokens"]))
    for plan in _candidate_plans(codes):
        fitted: set[str] = set()
        for index in range(codes.layer_count):
            layer = codes.with_plan(plan).layer(index)
            fitted |= layer.weights.keys()
            head = {HEAD: layer.head} if layer.head else {}
            for name, weight in (layer.weights | head).items():
                scales += _check_scales(name, on_device(weight, codes.device))
                coverage += _check_parts(name, weight)
            for name, pair in layer.cache_scales.items():
                if not all(scale.isfinite() and scale > 0 for scale in pair):
                    message = "A KV cache scale is zero, NaN or infinite."
                    scales.append(rules.SCALES_FINITE.error(name, message))
        coverage += [
            rules.LAYERS_QUANTIZED.error(name, f"It is planned as {format}, but has no codes.")
            for name, format in plan.items()
            if format != SOURCE and name not in fitted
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
        "scales_are_finite": rules.summarized(scales),
        "every_layer_covered": rules.summarized(coverage),
    }


def _candidate_plans(codes: Codes) -> list[dict[str, str]]:
    """Return the plan, and also the higher-precision candidate if the search has not yet run."""
    spec = codes.spec
    plan = spec.plan() | codes.plan
    if spec.wider in (None, SOURCE) or plan != spec.plan():
        return [plan]
    candidate = dict.fromkeys(plan, SOURCE) | dict.fromkeys(spec.searched, str(spec.wider))
    # A refit whose plan kept every layer in the base format has no higher-precision codes.
    layers = map(codes.with_plan(candidate).layer, range(codes.layer_count))
    return [plan, candidate] if any(layer.weights for layer in layers) else [plan]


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
        scale = getattr(weight, part)
        if scale is not None and not (scale.isfinite().all() and (scale > 0).all()):
            yield rules.SCALES_FINITE.error(f"{name}: {part}", "It is zero, NaN or infinite.")
    if e4m3.has_nan(weight.codes):
        yield rules.SCALES_FINITE.error(name, "Some of its codes are NaN.")


def _check_parts(name: str, weight: QuantizedWeight) -> Iterator[Finding]:
    needed = {
        "block_scales": weight.format.weights.scale_type is not None,
        "tensor_scale": weight.format.weights.global_scale,
        "input_scale": weight.format.has_input_scale,
    }
    rule = rules.EXPERT_COVERAGE if experts_name(name) else rules.LAYERS_QUANTIZED
    for part in (part for part in needed if needed[part] and getattr(weight, part) is None):
        yield rule.error(f"{name}: {part}", f"It is missing, and {weight.format.name} needs it.")
