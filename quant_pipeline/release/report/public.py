"""What a release may say about the run that made it.

A finding is free text, and may quote the user's data, a path or an engine's log. So a release
quotes only the findings that are listed here as unable to, and gives any other by its rule's id
and a fixed sentence. The terminal, Dagster and the report of a failed run show them in full.
"""

from collections.abc import Mapping
from typing import Any

from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding, Outcome

# These stages see the model and token ids, but neither the user's files nor an engine's log.
QUOTED_STAGES = ("recipe", "calibration", "search", "export")
# In any stage, these rules speak only of measurements and of the engines' tables.
QUOTED_RULES = {
    rule.id
    for rule in (
        *(rules.QUALITY_LIMIT, rules.BEATS_NEAREST, rules.PLAN_CORRECTED, rules.LOAD_NOT_TESTED),
        *(rules.TASK_RECOVERY, rules.ANSWER_LENGTH, rules.TOO_FEW_ITEMS),
    )
}
SUMMARIES = {
    rules.ENOUGH_TOKENS.id: "Some of the calibration data was left out, or fell short of the "
    "request.",
    rules.HELD_OUT_OVERLAP.id: "The held-out text may overlap the calibration data.",
    rules.SCALES_CONSUMED.id: "An engine may not use every scale or transform in these files.",
    rules.ENGINE_NOT_RUN.id: "An engine could not be run on these files.",
    rules.ENGINE_DEVIATES.id: "An engine's results differ from the reference on the original too.",
    rules.ENGINE_FORMAT.id: "An engine's support for this format is unconfirmed.",
    rules.ENGINE_ARCHITECTURE.id: "An engine's support for this architecture is unconfirmed.",
    rules.SHARD_GROUPS.id: "No engine ran at the requested tensor-parallel size.",
    rules.LOAD_ERRORS.id: "Some requests of a load test failed.",
}
WITHHELD = "The details are in the output of the run that made this release."

# The facts that hold no free text, of the stages whose other facts do.
_DATASET_FACTS = ("sequences", "images", "prefix_tokens", "digest")
_ENGINE_FACTS = (
    *("verdict", "evidence", "version", "layout", "serve_command", "unverified", "activations"),
    *("quality", "dtype", "weight_only", "load", "original_load", "speed_up"),
    # These answer the load test's own prompts, which are the same in every run.
    "samples",
)


def public_outcomes(outcomes: Mapping[str, Outcome]) -> dict[str, Outcome]:
    """Every check keeps its verdict."""
    return {
        stage: Outcome(
            _public_facts(stage, outcome.facts),
            {
                name: [*dict.fromkeys(_public_finding(stage, one) for one in findings)]
                for name, findings in outcome.checks.items()
            },
        )
        for stage, outcome in outcomes.items()
    }


def _public_finding(stage: str, finding: Finding) -> Finding:
    # No tensor's name has a slash, and an exception that a check quotes may name a file.
    has_path = "/" in f"{finding.subject}{finding.message}{finding.fix}"
    if (stage in QUOTED_STAGES or finding.rule in QUOTED_RULES) and not has_path:
        return finding
    message = f"{SUMMARIES.get(finding.rule, '')} {WITHHELD}".strip()
    return Finding(finding.rule, finding.severity, "", message)


def _public_facts(stage: str, facts: Mapping[str, Any]) -> Mapping[str, Any]:
    if stage == "dataset":
        return _only(facts, _DATASET_FACTS)
    if stage in ("load_test", "rehearsal") and "engines" in facts:
        engines = {name: _public_engine(own) for name, own in facts["engines"].items()}
        return {**facts, "engines": engines}
    return facts


def _public_engine(facts: Mapping[str, Any]) -> dict[str, Any]:
    """A dtype that fails is named without the exception that it raised."""
    failing = dict.fromkeys(facts.get("failing_dtypes", ()), "")
    return _only(facts, _ENGINE_FACTS) | {"failing_dtypes": failing}


def _only(facts: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: facts[name] for name in names if name in facts}
