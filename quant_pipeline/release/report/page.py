"""The report: one HTML file that needs nothing else, for a run that passed or one that didn't.

Reports get shared, so the calibration text is named in them but never quoted.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from quant_pipeline.hub.names import short_name
from quant_pipeline.process.progress import duration
from quant_pipeline.release.report import figures
from quant_pipeline.release.report.plots import draw_plots
from quant_pipeline.release.report.rendering import render
from quant_pipeline.release.report.verdicts import findings_of_check, verdict_of
from quant_pipeline.release.report.worst_layers import has_scores, worst_layers
from quant_pipeline.schema.facts import facts_of
from quant_pipeline.schema.findings import Finding, Outcome
from quant_pipeline.schema.request import Request
from quant_pipeline.schema.steps import PUBLISHING, STEPS

# By stage. The others take no time to speak of.
TIMED = {
    "rehearsal": "Rehearsal",
    "dataset": "Gathering text",
    "calibration": "Calibration",
    "scores": "Scoring the layers",
    "search": "Search",
    "export": "Export",
    "load_test": "Load test",
    "original_tasks": "Tasks, on the original",
    "checkpoint_tasks": "Tasks, on the checkpoint",
}


@dataclass(frozen=True)
class Check:
    name: str
    description: str
    verdict: str
    findings: list[Finding]


def write_report(
    file: Path,
    request: Request,
    outcomes: Mapping[str, Outcome],
    seconds: Mapping[str, float] | None = None,
) -> None:
    """`seconds` is what each stage's artifact took to make, whenever that was."""
    facts, seconds = facts_of(outcomes), seconds or {}

    def check(name: str, description: str) -> Check:
        findings = findings_of_check(name, outcomes) or []
        return Check(name, description, verdict_of(name, request, outcomes), findings)

    # The gates come after the report of a release, so only a run that they stopped shows them.
    steps = {
        step.title: [check(*one) for one in step.checks.items()]
        for step in STEPS
        if step is not PUBLISHING or "gates" in outcomes
    }
    doubted = [
        one for own in steps.values() for one in own if one.verdict in ("warning", "unchecked")
    ]
    page = render(
        "report.html",
        request=request,
        model=short_name(request.model),
        passed="load_test" in outcomes and all(each.passed for each in outcomes.values()),
        errors=[f for each in outcomes.values() for f in each.findings if f.severity == "error"],
        shown=figures.headline_texts(facts),
        how_measured=figures.how_measured(request, facts),
        plots=draw_plots(facts, "svg"),
        engines=figures.engines_of(facts),
        verdicts=figures.VERDICTS,
        evidence=figures.evidence_text,
        steps=steps,
        doubted=doubted,
        worst=worst_layers(facts),
        has_scores=has_scores(facts),
        times={label: seconds[stage] for stage, label in TIMED.items() if stage in seconds},
        duration=duration,
        **figures.task_texts(facts),
        recipe=figures.recipe_texts(request, facts),
    )
    file.write_text(page, encoding="utf-8", errors="replace")
