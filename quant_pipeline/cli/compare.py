"""`quant-pipeline compare`, which sets releases and anyone's checkpoints side by side."""

import json
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click
from rich import box
from rich.table import Table

from quant_pipeline.cli.options import option_for, typed_options
from quant_pipeline.cli.output import console, json_lines
from quant_pipeline.comparison.options import FOR_KL, WITH_TASKS
from quant_pipeline.errors import Refusal
from quant_pipeline.hub.names import short_name
from quant_pipeline.process.progress import show_progress
from quant_pipeline.release.comparison import published_entries, stored_entries
from quant_pipeline.release.report.figures import MEASURES, recovery_text
from quant_pipeline.schema.facts import AnswerFacts, TaskScore, cap_hides_growth
from quant_pipeline.schema.request import flag
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import published_name

if TYPE_CHECKING:
    from quant_pipeline.comparison.rows import Comparison

# The options whose defaults or meaning differ from those of `run`.
HELP = {
    "evaluation": "The data on which to measure KL. The default is text that the model generates, "
    "or UltraChat's test split if the model is too large for that.",
    "samples": "The number of evaluation sequences. The default is 64 on a GPU and 16 on a CPU.",
    "device": "Where to compute: auto (one free GPU), cpu or cuda:N.",
    "engine": "The engine that scores tasks, as NAME[@VERSION]. The default is the one that can "
    "load the most checkpoints.",
    "tp": "The tensor-parallel size with which the engine serves each checkpoint.",
    "concurrency": "The number of a task's requests that the engine gets at once.",
}


def _options_of_run(function: Callable[..., None]) -> Callable[..., None]:
    for name in reversed((*FOR_KL, *WITH_TASKS)):
        function = option_for(name, HELP.get(name))(function)
    return function


@click.command("compare")
@click.argument("model")
@click.option(
    "--with",
    "checkpoints",
    multiple=True,
    metavar="CHECKPOINT",
    help="Also score this checkpoint of MODEL: a folder, a hub id or an s3:// URL. Repeatable.",
)
@_options_of_run
@click.option("--all", "show_all", is_flag=True, help="Show every stored recipe, including trials.")
@click.option("--store", metavar="URL", help="The artifact store: a folder or s3:// URL.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object per checkpoint.")
def command(
    model: str,
    checkpoints: tuple[str, ...],
    show_all: bool,
    store: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Compare MODEL's published formats, and anyone's checkpoints of it, side by side.

    By itself, this shows the figures that the releases recorded. With --with, --evaluation or
    --task, it scores every release and checkpoint on the same data, and says which ones differ.
    """
    if not ((given := typed_options(options)) or checkpoints):
        _show_releases(model, show_all, store, as_json)
        return
    from quant_pipeline.comparison.compare import compare_checkpoints
    from quant_pipeline.resources.services import local_services

    with json_lines() as emit, show_progress():
        found = compare_checkpoints(local_services(store), model, checkpoints, given, show_all)
        for row in found.as_json() if as_json else ():
            emit(row)
    if not as_json:
        _print_comparison(found)


def _print_comparison(comparison: "Comparison") -> None:
    from quant_pipeline.comparison import tables

    console.print(f"{comparison.model}, on {comparison.data}", style="bold", soft_wrap=True)
    for number, name, size, contents in tables.listing(comparison.rows).lines:
        console.print(f"{number}: {name}\n   {size}; {contents}", soft_wrap=True)
    for measure in tables.measures(comparison.rows):
        console.print(f"\n{measure.title}", style="bold", soft_wrap=True)
        table = Table(*measure.header, box=None, pad_edge=False, header_style="dim")
        for line in measure.lines:
            table.add_row(*line)
        console.print(table)
        if measure.ties:
            console.print(measure.ties, style="cyan", soft_wrap=True)
    console.print(f"\n{tables.how_to_read(comparison.rows)}", style="dim")
    for note in (*comparison.warnings, *tables.notes(comparison.rows)):
        console.print(note, style="yellow", soft_wrap=True)
    console.print(f"Report: {comparison.report}", soft_wrap=True)


def _show_releases(model: str, show_all: bool, store: str | None, as_json: bool) -> None:
    artifacts = Store(store)
    name = published_name(artifacts, model)
    entries = (stored_entries if show_all else published_entries)(artifacts, name)
    if not entries:
        raise Refusal(
            f"Nothing is {'stored' if show_all else 'published'} for {name} in {artifacts.url}.",
            "`quant-pipeline list` shows what is, `quant-pipeline run` publishes, and --with "
            "compares anyone's checkpoints.",
        )
    if as_json:
        for entry in entries:
            click.echo(json.dumps(entry))
        return
    console.print(name, style="bold", soft_wrap=True)
    console.print(_table(entries))
    for number, entry in enumerate(entries if show_all else (), 1):
        console.print(f"{number}: {', '.join(entry['checkpoints'].values())}", soft_wrap=True)
    for caveat in _caveats(entries):
        console.print(caveat, style="yellow")


def _caveats(entries: list[dict[str, Any]]) -> Iterator[str]:
    """Yield a warning for each difference that makes the entries' figures incomparable."""
    for key, difference in (
        ("revision", "come from different revisions"),
        ("text", "were scored on different text"),
    ):
        if len({entry[key] for entry in entries}) > 1:
            yield f"These {difference}, so their quality doesn't compare."
    for task, scores in _scores_by_task(entries).items():
        if len({(score["items"], score["metric"]) for score in scores if score}) > 1:
            yield f"These were scored on different items of {task}, so recoveries don't compare."
    answers = [entry["answers"] for entry in entries if entry["answers"]]
    if len({(facts["prompts"], facts["most_tokens"]) for facts in answers}) > 1:
        yield "These had different prompts or caps, so their answers' lengths don't compare."


def _scores_by_task(entries: list[dict[str, Any]]) -> dict[str, list[TaskScore | None]]:
    names = (name for entry in entries for name in entry["tasks"])
    return {name: [entry["tasks"].get(name) for entry in entries] for name in names}


def _table(entries: list[dict[str, Any]]) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0))
    for number, entry in enumerate(entries, 1):
        title = f"{number}: {entry['format']}" if "published" in entry else entry["format"]
        table.add_column(title, justify="right", overflow="fold")
    table.add_row("Method", *(entry["method"] for entry in entries))
    if "published" in entries[0]:
        table.add_row("Published", *("yes" if entry["published"] else "" for entry in entries))
    for name in (name for name in entries[0].get("options", ()) if name not in ("method", "layer")):
        table.add_row(flag(name), *(_option_text(entry["options"][name]) for entry in entries))
    if any(entry["layer"] for entry in entries):
        table.add_row("Pinned layers", *("\n".join(entry["layer"]) for entry in entries))
    for key, measure in MEASURES.items():
        if any(key in entry for entry in entries):
            cells = (measure.show(entry[key]) if key in entry else "" for entry in entries)
            table.add_row(measure.label, *cells)
    for task, scores in _scores_by_task(entries).items():
        cells = (
            f"{recovery_text(score)}\n{score['items']:,} items" if score else "" for score in scores
        )
        table.add_row(f"Recovery on {task}", *cells)
    if any(answers := [entry["answers"] for entry in entries]):
        table.add_row(
            "Answers' length", *(_length_text(facts) if facts else "" for facts in answers)
        )
    if any(speeds := [entry["tokens_per_second"] for entry in entries]):
        table.add_row("Peak tokens a second", *(f"{s:,.0f}" if s else "" for s in speeds))
    for engine in dict.fromkeys(name for entry in entries for name in entry["engines"]):
        table.add_row(engine, *(entry["engines"].get(engine, "") for entry in entries))
    table.add_row("Revision", *(entry["revision"][:8] for entry in entries))
    return table


def _length_text(answers: AnswerFacts) -> str:
    return "hidden by the cap" if cap_hides_growth(answers) else f"{answers['increase']:+.1%}"


def _option_text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(_option_text, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return short_name(str(value)) if value else ""
