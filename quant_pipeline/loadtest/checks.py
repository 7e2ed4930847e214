"""Turn the load test's measurements into findings."""

import re
from collections.abc import Sequence

from quant_pipeline.formats import Format
from quant_pipeline.loadtest.agreement import WEIGHTS_DISTANCE_LIMIT, Agreement, Distance
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding
from quant_pipeline.schema.request import Request
from quant_pipeline.serving.load_client import LoadFigures
from quant_pipeline.serving.logs import READ_THE_LOG

# KL limits by the weights' bit width. They catch only gross failures; the comparison with RTN is
# the stricter check.
KL_LIMITS = {8: 0.15, 4: 1.5}
KL_WARNING = 0.2
RTN_RATIO = 1.2
# Absolute slack for a plan that quantizes almost nothing, where a ratio of KLs is only noise.
NEGLIGIBLE_KL = 1e-4
# Neither original is quantized, so they should differ only in the order of summation.
ORIGINAL_DISTANCE_LIMIT = WEIGHTS_DISTANCE_LIMIT
EXPERT_INPUT_SCALE = r"\.experts\..*input_scale$"
NO_SERVER = rules.LOAD_NOT_TESTED.unchecked(
    "speed",
    "No server was started, so latency and throughput were not measured.",
    "Configure an engine. If `transformers` is the only one, --compare-original starts its server.",
)
NOT_TIMED = rules.LOAD_NOT_TESTED.unchecked(
    "speed",
    "The engine was emulated on a CPU, which says nothing of its speed, so nothing was timed.",
    "Load-test it on a GPU.",
)


def check_loading(
    missing: Sequence[str], unexpected: Sequence[str], warnings: Sequence[str]
) -> list[Finding]:
    findings = [
        rules.WEIGHTS_KEPT.error(
            name,
            "transformers found no such tensor in the files, and left it uninitialized.",
            "Export again, and check that the config's targets name the quantized modules.",
        )
        for name in missing
    ]
    weight_only = [name for name in unexpected if re.search(EXPERT_INPUT_SCALE, name)]
    if weight_only:
        findings.append(
            rules.SCALES_CONSUMED.warning(
                weight_only[0],
                "transformers runs routed experts weight-only, so their input scales are unused.",
                "For an engine that quantizes the experts' activations, rely on the simulated KL.",
            )
        )
    findings += [
        rules.SCALES_CONSUMED.error(name, "transformers ignored this tensor.")
        for name in sorted({*unexpected} - {*weight_only})
    ]
    findings += [
        rules.SCALES_CONSUMED.error(
            "transformers", f'The loader warned: "{line}"', "Remove the cause that it names."
        )
        for line in warnings
    ]
    return rules.summarized(findings)


def check_answers(
    engine: str, answers: Sequence[Sequence[int]], originals: Sequence[Sequence[int]]
) -> list[Finding]:
    def is_stuck(answer: Sequence[int]) -> bool:
        return len(answer) > 1 and len(set(answer)) == 1

    if all(map(is_stuck, answers)) and not any(map(is_stuck, originals)):
        return [rules.ANSWERS_AGREE.error(engine, "Every answer repeats a single token.")]
    return []


def check_agreement(engine: str, agreement: Agreement) -> list[Finding]:
    if agreement.holds:
        return []
    message = (
        f"{engine} does not compute what was measured. Over {agreement.tokens} tokens "
        f"({agreement.measure}, in nats) it is {agreement.distance:.3g} from the calibrated "
        f"model, with a limit of {agreement.distance_limit:.3g}, and {agreement.engine_error:.3g} "
        f"from the original, with a limit of {agreement.engine_error_limit:.3g}."
    )
    return [rules.ANSWERS_AGREE.error(engine, message)]


def check_distance(engine: str, distance: Distance | None, how: str) -> list[Finding]:
    if distance is None or distance.holds:
        return []
    message = f"{engine} does not compute what the files should give. {how}, {_how_far(distance)}"
    return [rules.ANSWERS_AGREE.error(engine, message)]


def check_own_deviation(engine: str, distance: Distance, is_proof: bool = True) -> list[Finding]:
    """Judge the unquantized model. Unless `is_proof`, the emulation may be what deviates."""
    if distance.holds:
        return []
    if not is_proof:
        message = (
            f"Emulated, {engine} computes this model differently from transformers even "
            f"unquantized, and may do so on a GPU too. On the original's weights, "
            f"{_how_far(distance)}"
        )
        return [rules.ENGINE_NOT_RUN.unchecked(engine, message, "Load-test it on a GPU.")]
    message = (
        f"{engine} computes this model differently from transformers even unquantized, so the "
        f"deviation is the engine's own. On the original's weights, {_how_far(distance)}"
    )
    return [rules.ENGINE_DEVIATES.error(engine, message)]


def _how_far(distance: Distance) -> str:
    return (
        f"its log probabilities of {distance.tokens} tokens are {distance.distance:.3g} nats from "
        f"ours, with a limit of {distance.distance_limit:.3g}."
    )


def check_weights(engine: str, distance: float) -> list[Finding]:
    if distance <= WEIGHTS_DISTANCE_LIMIT:
        return []
    message = (
        f"{engine} reads other weights than were measured: with activation quantization off, its "
        f"median KL from the calibrated model is {distance:.3g}, and the limit is "
        f"{WEIGHTS_DISTANCE_LIMIT}."
    )
    return [rules.ANSWERS_AGREE.error(engine, message)]


def check_original(engine: str, distance: float) -> list[Finding]:
    if distance <= ORIGINAL_DISTANCE_LIMIT:
        return []
    message = (
        f"From the source's files {engine} loads another model than the one that was quantized: "
        f"its median KL from ours is {distance:.3g}, and the limit is {ORIGINAL_DISTANCE_LIMIT}."
    )
    fix = "Load the source with `from_pretrained`, save it in a new folder, and quantize that."
    return [rules.ANSWERS_AGREE.error("the original", message, fix)]


def check_quality(request: Request, format: Format, kl: float, nearest_kl: float) -> list[Finding]:
    """Check KL against its limit and against RTN.

    `format` is the plan's lowest-precision format. Comparisons are written as `not kl <= limit`, so
    that NaN fails.
    """
    limit = KL_LIMITS[format.weights.element.bits] if request.max_kl is None else request.max_kl
    more_bits = "Spend more bits with --bits or --max-kl, or choose a higher-precision format."
    if request.max_kl is not None:
        more_bits = "Raise --max-kl, or start from a higher-precision format."
    findings = []
    if not kl <= limit:
        limit_name = f"the limit for {format.name}" if request.max_kl is None else "--max-kl"
        message = f"KL on held-out data is {kl:.4g}, and {limit_name} is {limit:g}."
        findings.append(rules.QUALITY_LIMIT.error(format.name, message, more_bits))
    elif request.max_kl is None and kl > KL_WARNING:
        message = f"KL on held-out data is {kl:.3g}. Above {KL_WARNING}, answers differ visibly."
        findings.append(rules.QUALITY_LIMIT.warning(format.name, message, more_bits))
    if not kl <= RTN_RATIO * nearest_kl + NEGLIGIBLE_KL:
        message = (
            f"KL on held-out data is {kl:.4g}, more than {RTN_RATIO} times the {nearest_kl:.4g} "
            "of plain RTN (round-to-nearest)."
        )
        fix = "Use more calibration data, or data that is more like the evaluation data."
        findings.append(rules.BEATS_NEAREST.error(format.name, message, fix))
    return findings


def check_load(engine: str, request: Request, levels: Sequence[LoadFigures]) -> list[Finding]:
    findings = []

    def report_missed_limit(message: str) -> None:
        fix = (
            "Lower --concurrency, choose a lower-precision format or a faster GPU, or raise the "
            "limit."
        )
        findings.append(rules.LOAD_LIMIT.error(engine, message, fix))

    for level in levels:
        at = f"at {level.concurrency} concurrent requests"
        if level.errors:
            message = f"{level.errors} of {level.requests} failed {at}: {level.first_error}"
            findings.append(rules.LOAD_ERRORS.error(engine, message, READ_THE_LOG))
            continue
        for name, measured, limit in (
            ("time to first token", level.first_token_p99_ms, request.max_first_token_ms),
            ("time per token", level.token_p99_ms, request.max_token_ms),
        ):
            if limit is not None and measured is None:
                report_missed_limit(f"Answers {at} were too short to measure the {name}.")
            elif limit is not None and measured is not None and measured > limit:
                report_missed_limit(
                    f"The p99 {name} is {measured:g} ms {at}, and the limit is {limit:g}."
                )
    peak, minimum = max(level.tokens_per_second for level in levels), request.min_tokens_per_second
    if minimum is not None and peak < minimum:
        report_missed_limit(
            f"Throughput peaks at {peak:g} tokens a second, and at least {minimum:g} is required."
        )
    return findings
