"""Builds the metadata of `engine_load_test`: the result, then a comparison of the formats."""

from typing import Any

import dagster as dg
from rich.filesize import decimal

from quant_pipeline.assets.metadata import figures, plots, table
from quant_pipeline.release.comparison import published_entries
from quant_pipeline.release.report.figures import (
    MEASURES,
    answers_text,
    headline_numbers,
    task_rows,
)
from quant_pipeline.release.report.server import report_link
from quant_pipeline.release.stored_reports import report_of
from quant_pipeline.release.summary import summarize
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.schema.result import Result
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.chain import Chain


def describe_result(store: Store, chain: Chain) -> dict[str, Any]:
    result, facts = summarize(store, chain), chain.facts(store)
    metadata = _headline(result)
    metadata["report"] = dg.MetadataValue.url(report_link(store, report_of(store, chain)))
    if rows := task_rows(facts.get("tasks", {}).get("tasks", {})):
        metadata["tasks"] = table(rows)
    if answers := answers_text(facts.get("tasks", {}).get("answers")):
        metadata["answers"] = answers
    metadata |= _comparison(store, result.model) | plots(store, chain)
    for name, levels in result.load.items():
        metadata[f"load/{name}"] = table(levels)
    # These plain values are for programs and for Dagster's plots over time.
    metadata |= {"published": bool(result.checkpoints) and not result.trial, "trial": result.trial}
    metadata |= figures(headline_numbers(facts))
    return metadata | {f"verdict/{name}": verdict for name, verdict in result.engines.items()}


def _headline(result: Result) -> dict[str, Any]:
    status = "Trial: the published pointer did not move" if result.trial else result.status.title()
    warnings = sum(finding.severity == "warning" for finding in result.findings)
    # Dagster shows a path value with a copy button.
    copyable = {
        **{f"Checkpoint, {layout}": place for layout, place in result.checkpoints.items()},
        **({"Released to": result.output} if result.output else {}),
    }
    return {
        "Result": status + (f", with {warnings} warning{'s' * (warnings > 1)}" if warnings else ""),
        **{label: dg.MetadataValue.path(text) for label, text in copyable.items()},
        "Size": f"{decimal(result.bytes or 0)}, from {decimal(result.source_bytes or 0)}, at "
        f"{result.bits:.2f} bits per weight",
        "KL": f"{result.kl:.4f} nats per token",
        "Verdicts": ", ".join(f"{name}: {verdict}" for name, verdict in result.engines.items()),
        **{f"Serve on {name}": dg.MetadataValue.path(text) for name, text in result.serve.items()},
    }


def _comparison(store: Store, model: str) -> dict[str, Any]:
    """Compare the formats that are published so far. A backfill's last run shows them all."""
    entries = [
        entry for entry in published_entries(store, model) if {"bytes", "kl"} <= entry.keys()
    ]
    if len(entries) < 2:
        return {}
    points = [(entry["format"], entry["bytes"], entry["kl"]) for entry in entries]

    def draw(_: object) -> Outcome:
        from quant_pipeline.release.report.plots import comparison_as_markdown

        return Outcome({"picture": comparison_as_markdown(points)})

    rows = [
        {
            "Format": entry["format"],
            **{
                MEASURES[key].label: MEASURES[key].show(entry[key])
                for key in ("bytes", "bits", "kl")
            },
            "Method": entry["method"],
            "Text": str(entry["text"])[:8],
        }
        for entry in entries
    ]
    picture = store.build("plots", {"comparison": points}, draw, resume=False).outcome.facts[
        "picture"
    ]
    return {"Formats compared": table(rows), "Size against KL": dg.MetadataValue.md(picture)}
