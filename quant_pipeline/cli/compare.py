"""`quant-pipeline compare`: a model's published formats, side by side."""

import json
from typing import Any

import click
from rich import box
from rich.table import Table

from quant_pipeline.cli.output import console
from quant_pipeline.errors import Refusal
from quant_pipeline.facts import facts_of
from quant_pipeline.findings import Outcome
from quant_pipeline.report.figures import MEASURES, engines_of, headline_numbers
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import Release, all_current, published_name


@click.command("compare")
@click.argument("model")
@click.option("--store", metavar="URL", help="The artifact store: a folder or s3:// URL.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a format.")
def command(model: str, store: str | None, as_json: bool) -> None:
    """Set a model's published formats side by side, the smallest first."""
    artifacts = Store(store)
    name = published_name(artifacts, model)
    entries = [_describe(artifacts, release) for release in all_current(artifacts, name)]
    if not entries:
        raise Refusal(
            f"Nothing is published for {name} in {artifacts.url}.",
            "`quant-pipeline list` shows what is, and `quant-pipeline run` publishes.",
        )
    entries.sort(key=lambda entry: (entry.get("bits", 0), entry["format"]))
    if as_json:
        for entry in entries:
            click.echo(json.dumps(entry))
        return
    console.print(name, style="bold", soft_wrap=True)
    console.print(_table(entries))
    for key, difference in (
        ("revision", "come from different revisions"),
        ("text", "were scored on different text"),
    ):
        if len({entry[key] for entry in entries}) > 1:
            console.print(f"These {difference}, so their quality doesn't compare.", style="yellow")


def _describe(store: Store, release: Release) -> dict[str, Any]:
    stages = release.artifacts.keys() & {"dataset", "export", "load_test"}
    facts = facts_of({s: store.outcome(s, release.artifacts[s]) or Outcome() for s in stages})
    # The pointer's own figures outlive the artifacts that `gc` removes.
    kept = headline_numbers(facts_of({"load_test": Outcome(release.facts)}))
    levels = [level for own in engines_of(facts).values() for level in own.get("load") or []]
    return {
        "model": release.model,
        "format": release.format,
        "revision": release.revision,
        "method": release.request["method"],
        "layer": release.request.get("layer", []),
        **kept | headline_numbers(facts),
        "tokens_per_second": max((level["tokens_per_second"] for level in levels), default=None),
        "engines": release.facts.get("engines", {}),
        "evidence": release.facts.get("evidence", {}),
        "text": facts.get("dataset", {}).get("held_out_digest") or release.artifacts.get("dataset"),
        "checkpoints": release.checkpoints,
    }


def _table(entries: list[dict[str, Any]]) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0))
    for entry in entries:
        table.add_column(entry["format"], justify="right", no_wrap=True)
    table.add_row("Method", *(entry["method"] for entry in entries))
    if any(entry["layer"] for entry in entries):
        table.add_row("Pinned layers", *("\n".join(entry["layer"]) for entry in entries))
    for key, measure in MEASURES.items():
        if any(key in entry for entry in entries):
            cells = (measure.show(entry[key]) if key in entry else "" for entry in entries)
            table.add_row(measure.label, *cells)
    if any(speeds := [entry["tokens_per_second"] for entry in entries]):
        table.add_row("Peak tokens a second", *(f"{s:,.0f}" if s else "" for s in speeds))
    for engine in dict.fromkeys(name for entry in entries for name in entry["engines"]):
        table.add_row(engine, *(entry["engines"].get(engine, "") for entry in entries))
    table.add_row("Revision", *(entry["revision"][:8] for entry in entries))
    return table
