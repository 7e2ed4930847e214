"""Decide each check's status, for both the report and the UI.

A check that didn't run can't pass.
"""

from collections.abc import Mapping
from typing import Literal

from quant_pipeline.release.report.figures import engines_of
from quant_pipeline.schema.facts import Facts, facts_of
from quant_pipeline.schema.findings import Finding, Outcome, passed
from quant_pipeline.schema.request import Options

CheckStatus = Literal["passed", "warning", "unchecked", "failed", "not run", "not asked"]

# These checks are about running an engine, and each has the verdicts that leave it unproven.
OF_ENGINES = {
    "loads_every_tensor": ("contract",),
    "generates_with_default_options": ("contract", "loaded"),
    "agrees_with_reference": ("contract", "loaded"),
}


def findings_of_check(name: str, outcomes: Mapping[str, Outcome]) -> list[Finding] | None:
    """Return a check's findings from every stage, or None if no stage reached the check."""
    found = [outcome.checks[name] for outcome in outcomes.values() if name in outcome.checks]
    return (
        [*dict.fromkeys(finding for findings in found for finding in findings)] if found else None
    )


def status_of(name: str, options: Options, outcomes: Mapping[str, Outcome]) -> CheckStatus:
    facts, findings = facts_of(outcomes), findings_of_check(name, outcomes)
    if findings and not passed(findings):
        return "failed"
    if not _was_asked(name, options, facts):
        return "not asked"
    engines = engines_of(facts).values()
    not_run = [engine["verdict"] in OF_ENGINES.get(name, ()) for engine in engines]
    untimed = name == "serves_under_load" and not any(engine.get("load") for engine in engines)
    if findings is None or untimed or (not_run and all(not_run)):
        return "not run"
    severities = {finding.severity for finding in findings}
    if "warning" in severities:
        return "warning"
    return "unchecked" if "unchecked" in severities or any(not_run) else "passed"


def _was_asked(name: str, options: Options, facts: Facts) -> bool:
    return {
        "loss_is_finite": options.has_budget,
        "budget_holds": options.has_budget,
        "required_engines_ran": options.require_ran,
        "tasks_recover": options.min_recovery is not None,
        "answers_keep_their_length": options.max_length_increase is not None,
        "passes_the_watch_lists_gates": facts.get("gates", {}).get("watched", False),
    }.get(name, True)
