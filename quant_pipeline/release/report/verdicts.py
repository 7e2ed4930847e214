"""What each check may claim, for the report and the UI alike. Only what was done can pass."""

from collections.abc import Mapping
from typing import Literal

from quant_pipeline.release.report.figures import engines_of
from quant_pipeline.schema.facts import Facts, facts_of
from quant_pipeline.schema.findings import Finding, Outcome, passed
from quant_pipeline.schema.request import Options

Verdict = Literal["passed", "warning", "unchecked", "failed", "not run", "not asked"]

# Each speaks of what the engines did.
OF_ENGINES = ("loads_every_tensor", "generates_with_default_options", "agrees_with_reference")


def findings_of_check(name: str, outcomes: Mapping[str, Outcome]) -> list[Finding] | None:
    """None if nothing reached it."""
    found = [outcome.checks[name] for outcome in outcomes.values() if name in outcome.checks]
    return [*dict.fromkeys(finding for each in found for finding in each)] if found else None


def verdict_of(name: str, options: Options, outcomes: Mapping[str, Outcome]) -> Verdict:
    facts, findings = facts_of(outcomes), findings_of_check(name, outcomes)
    if findings and not passed(findings):
        return "failed"
    if not _was_asked(name, options, facts):
        return "not asked"
    engines = engines_of(facts).values()
    idle = [engine["verdict"] == "contract" for engine in engines] if name in OF_ENGINES else []
    untimed = name == "serves_under_load" and not any(engine.get("load") for engine in engines)
    if findings is None or untimed or (idle and all(idle)):
        return "not run"
    severities = {finding.severity for finding in findings}
    if "warning" in severities:
        return "warning"
    return "unchecked" if "unchecked" in severities or any(idle) else "passed"


def _was_asked(name: str, options: Options, facts: Facts) -> bool:
    return {
        "loss_is_finite": options.has_budget,
        "budget_holds": options.has_budget,
        "required_engines_ran": options.require_ran,
        "tasks_recover": options.min_recovery is not None,
        "answers_keep_their_length": options.max_length_increase is not None,
        "passes_the_watch_lists_gates": facts.get("gates", {}).get("watched", False),
    }.get(name, True)
