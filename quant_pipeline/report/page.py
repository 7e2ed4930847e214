"""The report: one HTML file that needs nothing else, for a run that passed or one that didn't."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from quant_pipeline import calibration, data, engines, export, rehearsal, search
from quant_pipeline.findings import Finding, Outcome, passed
from quant_pipeline.report import figures
from quant_pipeline.report.plots import draw_plots
from quant_pipeline.report.rendering import render
from quant_pipeline.request import Request

CHECKS_BY_STEP = {
    "Rehearsal": rehearsal.CHECKS,
    "Calibration data": data.CHECKS,
    "Calibration": calibration.CHECKS,
    "Search": search.CHECKS,
    "Export": export.CHECKS,
    "Load test": engines.CHECKS,
}


@dataclass(frozen=True)
class Check:
    name: str
    description: str
    verdict: str
    findings: list[Finding]


def write_report(file: Path, request: Request, outcomes: Mapping[str, Outcome]) -> None:
    facts = {stage: outcome.facts for stage, outcome in outcomes.items()}
    findings = {name: found for each in outcomes.values() for name, found in each.checks.items()}
    steps = {
        step: [_check(name, text, findings.get(name)) for name, text in checks.items()]
        for step, checks in CHECKS_BY_STEP.items()
    }
    page = render(
        "report.html",
        request=request,
        passed="load_test" in outcomes and all(each.passed for each in outcomes.values()),
        errors=[f for each in outcomes.values() for f in each.findings if f.severity == "error"],
        shown=figures.headline_texts(facts),
        how_measured=figures.how_measured(request, facts),
        plots=draw_plots(facts, "svg"),
        engines=figures.engines_of(facts),
        verdicts=figures.VERDICTS,
        steps=steps,
        recipe=figures.recipe_texts(request, facts),
        dataset=facts.get("dataset", {}),
    )
    file.write_text(page, encoding="utf-8", errors="replace")


def _check(name: str, description: str, findings: list[Finding] | None) -> Check:
    if findings is None:
        return Check(name, description, "not reached", [])
    severities = {finding.severity for finding in findings}
    doubt = next((each for each in ("warning", "unchecked") if each in severities), None)
    return Check(name, description, doubt or "passed" if passed(findings) else "failed", findings)
