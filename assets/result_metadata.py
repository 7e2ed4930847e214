"""Builds the metadata of `engine_load_test`: the result, then a comparison of the formats."""

from typing import Any

import dagster as dg
from rich.filesize import decimal

from quant_pipeline.assets.metadata import figures, plots, table
from quant_pipeline.release.comparison import published_entries
from quant_pipeline.release.recipe_text import recipe_flags, replacement_text
from quant_pipeline.release.report.figures import (
    MEASURES,
    answers_text,
    engines_of,
    headline_numbers,
    task_rows,
)
from quant_pipeline.release.report.server import report_link
from quant_pipeline.release.stored_reports import report_of
from quant_pipeline.release.summary import serve_commands, summarize
from quant_pipeline.schema.facts import facts_of
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.schema.request import Request
from quant_pipeline.schema.result import Result
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.chain import Chain
from quant_pipeline.store.releases import Release, all_current, current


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
    release = current(store, result.model, result.format)
    # If the pointer has moved on since this run published, the sensor reports where it is now.
    if release and (not metadata["published"] or release.key == chain.keys["release"]):
        metadata |= names_release(release)
    return metadata | {f"verdict/{name}": verdict for name, verdict in result.engines.items()}


def describe_release(store: Store, release: Release) -> dict[str, Any]:
    """Describe a release from its pointer, since `gc` may have removed its stages' artifacts."""
    kept = release.facts
    test = store.outcome("load_test", release.artifacts.get("load_test", "")) or Outcome()
    measured = {"quality": kept["quality"], **test.facts}
    facts = facts_of({"export": Outcome(kept), "load_test": Outcome(measured)})
    result = Result(
        release.model,
        release.format,
        "published",
        checkpoints=release.checkpoints,
        serve=serve_commands(engines_of(facts), kept["layouts"], release.checkpoints),
        bits=kept["bits"],
        kl=kept["kl"],
        engines=kept["engines"],
        bytes=kept.get("bytes"),
        source_bytes=kept.get("source_bytes"),
    )
    metadata = _headline(result)
    if release.restores:
        metadata["Result"] = f"Rolled back to release {release.restores}"
    metadata["Recipe"] = recipe_flags(Request.from_stored(release.request))
    metadata["report"] = dg.MetadataValue.url(report_link(store, release))
    if rows := task_rows(kept.get("tasks", {})):
        metadata["tasks"] = table(rows)
    metadata |= {"published": True, "trial": False} | names_release(release)
    metadata |= figures(headline_numbers(facts))
    return metadata | {f"verdict/{name}": verdict for name, verdict in result.engines.items()}


def names_release(release: Release) -> dict[str, Any]:
    """Return the metadata by which an event says which release is current."""
    return {"current_release": release.number, "current_release_key": release.key}


def _headline(result: Result) -> dict[str, Any]:
    status = "Trial: the published pointer did not move" if result.trial else result.status.title()
    warnings = sum(finding.severity == "warning" for finding in result.findings)
    drafts = "Agrees with the model on {:.1%} of tokens, and the original's on {:.1%}"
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
        **(
            {"MTP draft": drafts.format(result.draft_agreement, result.original_draft_agreement)}
            if result.draft_agreement is not None
            else {}
        ),
        "Verdicts": ", ".join(f"{name}: {verdict}" for name, verdict in result.engines.items()),
        **{f"Serve on {name}": dg.MetadataValue.path(text) for name, text in result.serve.items()},
        **({"Replaces": replacement_text(result.replaces)} if result.replaces else {}),
    }


def _comparison(store: Store, model: str) -> dict[str, Any]:
    """Compare the formats that are published so far. A backfill's last run shows them all."""
    entries = [
        entry for entry in published_entries(store, model) if {"bytes", "kl"} <= entry.keys()
    ]
    if len(entries) < 2:
        return {}
    labels = {release.format: _label(release) for release in all_current(store, model)}
    points = [(labels[entry["format"]], entry["bytes"], entry["kl"]) for entry in entries]

    def draw(_: object) -> Outcome:
        from quant_pipeline.release.report.plots import comparison_as_markdown

        return Outcome({"picture": comparison_as_markdown(points)})

    rows = [
        {
            "Format": labels[entry["format"]],
            **{
                MEASURES[key].label: MEASURES[key].show(entry[key])
                for key in ("kl", "bytes", "bits")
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


def _label(release: Release) -> str:
    request = Request.from_stored(release.request)
    return f"{release.format} mix" if request.has_budget or request.layer else release.format
