"""`make bench`: run each row that the work folder doesn't hold yet, and print the tables."""

from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import click

from benchmarks import table
from benchmarks.process import ROOT
from benchmarks.protocol import Protocol
from benchmarks.rows import SUITES, Row
from benchmarks.work import Work
from quant_pipeline.errors import Refusal
from quant_pipeline.schema.request import parse_formats

TEXT = click.Path(exists=True, dir_okay=False, resolve_path=True)


@click.command(context_settings={"show_default": True})
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Hub id or folder.")
@click.option("--calibration", type=TEXT, required=True, help="JSON Lines with a `text` field.")
@click.option("--evaluation", type=TEXT, required=True, help="Evaluation data, in the same form.")
@click.option("--format", "formats", default="all", help="Formats, comma-separated.")
@click.option("--samples", default=Protocol.samples, help="Windows to calibrate on.")
@click.option("--windows", default=Protocol.windows, help="Windows to score.")
@click.option("--length", default=Protocol.length, help="Tokens of each window.")
@click.option("--int4-group", default=Protocol.int4_group, help="The peers' int4 group size.")
@click.option("--device", default=Protocol.device, help="cpu or cuda:N.")
@click.option("--threads", default=Protocol.threads, help="CPU threads for every tool.")
@click.option("--jobs", type=click.IntRange(1), help="Rows to run at once. [2 on a CPU, else 1]")
@click.option("--widen", is_flag=True, help="Peers multiply in float32 where bfloat16 is emulated.")
@click.option("--fuse", is_flag=True, help="Compile AutoRound's NVFP4 rounding, to save time.")
@click.option("--suite", "suites", type=click.Choice(SUITES), multiple=True, default=["uniform"])
@click.option("--work", type=Path, default=ROOT / "build/bench", help="Keeps the finished rows.")
@click.option("--only", multiple=True, default=["*"], help="Run only rows named like this glob.")
@click.option("--redo", is_flag=True, help="Run the chosen rows again, finished or not.")
@click.option("--write-docs", is_flag=True, help="Put the suites' tables in the docs.")
def main(
    formats: str,
    suites: list[str],
    work: Path,
    only: list[str],
    redo: bool,
    write_docs: bool,
    **protocol: Any,
) -> None:
    """Quantize one model with quant-pipeline and its peers, and score every export the same way."""
    if Path(protocol["model"]).is_dir():
        protocol["model"] = str(Path(protocol["model"]).resolve())
    protocol["jobs"] = protocol["jobs"] or (2 if protocol["device"] == "cpu" else 1)
    try:
        run, names = Work(work.resolve(), Protocol(**protocol)), parse_formats([formats])
        rows = {suite: [row for name in names for row in SUITES[suite](name)] for suite in suites}
        chosen = _choose(run, [row for suite in suites for row in rows[suite]], only, redo)
        # Rows with a budget need each other's results, so those of one format run in order.
        queues = table.grouped(chosen, lambda row: row.format if row.mixed else row)
        with ThreadPoolExecutor(run.protocol.jobs) as pool:
            [*pool.map(partial(_finish, run), queues)]
        for suite in suites:
            _report(run, suite, rows[suite], write_docs)
    except Refusal as refusal:
        raise click.ClickException(str(refusal)) from None
    if any("error" in (run.result(row) or {}) for row in chosen):
        raise SystemExit(1)


def _choose(run: Work, rows: list[Row], globs: list[str], redo: bool) -> list[Row]:
    rows = [*dict.fromkeys(rows)]
    if not (chosen := [row for row in rows if any(fnmatch(row.name, glob) for glob in globs)]):
        names = ", ".join(row.name for row in rows) or "none in these formats"
        raise Refusal(
            f"No row is chosen. The suites' rows are: {names}.", "Change --only or --format."
        )
    if redo:  # A row's store also holds the checkpoints of its other budgets.
        homes = {run.home(row) for row in chosen}
        chosen = [row for row in rows if run.home(row) in homes]
        for row in chosen:
            run.forget(row)
    return chosen


def _report(run: Work, suite: str, rows: list[Row], write_docs: bool) -> None:
    if results := _results(run, rows, paired=suite in table.PAIRED):
        sections = table.render(suite, run.protocol, results)
        click.echo(sections[suite])
        for name in sections.keys() & table.PAGES.keys() if write_docs else ():
            table.write_into(ROOT / table.PAGES[name], name, sections[name])


def _finish(run: Work, rows: list[Row]) -> None:
    for row in rows:
        click.echo(row.name, err=True)
        if run.result(row) is None:
            run.run(row)
        run.score(row)


def _results(run: Work, rows: list[Row], paired: bool) -> table.Results:
    """Return the finished rows. With `paired`, each is compared with the rest of its group."""
    results = {row: result for row in rows if (result := run.result(row))}
    scored = [row for row in results if paired and "score" in results[row]]
    for group in table.grouped(scored, lambda row: row.group):
        for row, score in run.compare(group).items():
            results[row]["score"] = score
    return results


if __name__ == "__main__":
    main()
