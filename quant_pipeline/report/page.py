"""The report: one HTML file that needs nothing else, for a run that passed or one that didn't.

Reports get shared, so the calibration text is named in them but never quoted.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from quant_pipeline.facts import facts_of
from quant_pipeline.findings import Finding, Outcome, passed
from quant_pipeline.report import figures
from quant_pipeline.report.plots import draw_plots
from quant_pipeline.report.rendering import render
from quant_pipeline.request import Request
from quant_pipeline.steps import PUBLISHING, STEPS


@dataclass(frozen=True)
class Check:
    name: str
    description: str
    verdict: str
    findings: list[Finding]


def write_report(file: Path, request: Request, outcomes: Mapping[str, Outcome]) -> None:
    facts = facts_of(outcomes)
    findings: dict[str, list[Finding]] = {}
    for outcome in outcomes.values():
        for name, found in outcome.checks.items():
            findings.setdefault(name, []).extend(found)
    # The gates come after the report of a release, so only a run that they stopped shows them.
    steps = {
        step.title: _checks(step.checks, findings)
        for step in STEPS
        if step is not PUBLISHING or findings.keys() & step.checks.keys()
    }
    page = render(
        "report.html",
        request=request,
        model=figures.short_name(request.model),
        passed="load_test" in outcomes and all(each.passed for each in outcomes.values()),
        errors=[f for each in outcomes.values() for f in each.findings if f.severity == "error"],
        shown=figures.headline_texts(facts),
        how_measured=figures.how_measured(request, facts),
        plots=draw_plots(facts, "svg"),
        engines=figures.engines_of(facts),
        verdicts=figures.VERDICTS,
        evidence=figures.evidence_text,
        steps=steps,
        recipe=figures.recipe_texts(request, facts),
    )
    file.write_text(page, encoding="utf-8", errors="replace")


def _checks(descriptions: dict[str, str], findings: dict[str, list[Finding]]) -> list[Check]:
    return [
        Check(name, description, _verdict(findings.get(name)), findings.get(name, []))
        for name, description in descriptions.items()
    ]


def _verdict(findings: list[Finding] | None) -> str:
    if findings is None:
        return "not run"
    if not passed(findings):
        return "failed"
    severities = {finding.severity for finding in findings}
    return next((doubt for doubt in ("warning", "unchecked") if doubt in severities), "passed")
