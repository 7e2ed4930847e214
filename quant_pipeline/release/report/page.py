"""Write the report, a self-contained HTML file for a run that passed or failed.

Reports get shared, so they name the calibration data but never quote it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from quant_pipeline.hub.names import short_name
from quant_pipeline.process.progress import duration
from quant_pipeline.release.report import beyond_kl, figures
from quant_pipeline.release.report.check_status import findings_of_check, status_of
from quant_pipeline.release.report.plots import draw_plots
from quant_pipeline.release.report.rendering import render
from quant_pipeline.release.report.worst_layers import has_scores, worst_layers
from quant_pipeline.schema.facts import facts_of
from quant_pipeline.schema.findings import Finding, Outcome
from quant_pipeline.schema.request import Request
from quant_pipeline.schema.steps import PUBLISHING, STEPS

# The label of each stage whose time is shown. The other stages take a negligible time.
TIMED = {
    "rehearsal": "Rehearsal",
    "dataset": "Calibration data",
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
    status: str
    findings: list[Finding]


def write_report(
    file: Path,
    request: Request,
    outcomes: Mapping[str, Outcome],
    seconds: Mapping[str, float] | None = None,
) -> None:
    """Write the report. `seconds` is how long each stage took to build, even in an earlier run."""
    facts, seconds = facts_of(outcomes), seconds or {}

    def check(name: str, description: str) -> Check:
        findings = findings_of_check(name, outcomes) or []
        return Check(name, description, status_of(name, request, outcomes), findings)

    # The gates run after a release's report is written, so only a run that they stopped shows them.
    steps = {
        step.title: [check(name, description) for name, description in step.checks.items()]
        for step in STEPS
        if step is not PUBLISHING or "gates" in outcomes
    }
    doubted = [
        row for rows in steps.values() for row in rows if row.status in ("warning", "unchecked")
    ]
    test = facts.get("load_test", {})
    page = render(
        "report.html",
        request=request,
        model=short_name(request.model),
        passed="load_test" in outcomes and all(outcome.passed for outcome in outcomes.values()),
        errors=[
            f for outcome in outcomes.values() for f in outcome.findings if f.severity == "error"
        ],
        shown=figures.headline_texts(facts),
        simulated_kl=test.get("simulated_kl")
        if test.get("quality_from") == "transformers"
        else None,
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
        **beyond_kl.template_values(facts),
        recipe=figures.recipe_texts(request, facts),
    )
    file.write_text(page, encoding="utf-8", errors="replace")
