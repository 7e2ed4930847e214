"""`make bench`: run each row that the work folder doesn't hold yet, and print the tables."""

from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import click

from benchmarks import table
from benchmarks.process import ROOT
from benchmarks.protocol import Protocol
from benchmarks.rows import SUITES, USUAL_SUITES
from benchmarks.work import Work
from quant_pipeline.errors import Refusal
from quant_pipeline.schema.request import parse_formats

TEXT = click.Path(exists=True, dir_okay=False, resolve_path=True)


@click.command(context_settings={"show_default": True})
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Hub id or folder.")
@click.option("--calibration", type=TEXT, required=True, help="JSON Lines with a `text` field.")
@click.option("--evaluation", type=TEXT, required=True, help="Evaluation data, in the same form.")
@click.option("--format", "formats", default="all", help="Formats, comma-separated.")
@click.option("--samples", default=Protocol.samples, help="Documents to calibrate on.")
@click.option("--windows", default=Protocol.windows, help="Documents to evaluate on.")
@click.option("--length", default=Protocol.length, help="Tokens of each document.")
@click.option("--int4-group", default=Protocol.int4_group, help="The peers' int4 group size.")
@click.option("--device", default=Protocol.device, help="cpu or cuda:N.")
@click.option("--threads", default=Protocol.threads, help="CPU threads for every tool.")
@click.option("--widen", is_flag=True, help="Peers multiply in float32 where bfloat16 is emulated.")
@click.option("--fuse", is_flag=True, help="Compile AutoRound's NVFP4 rounding, to save time.")
@click.option("--suite", "suites", type=click.Choice(SUITES), multiple=True, default=USUAL_SUITES)
@click.option("--work", type=Path, default=ROOT / "build/bench", help="Keeps the finished rows.")
@click.option("--only", multiple=True, default=["*"], help="Run only rows named like this glob.")
@click.option("--redo", is_flag=True, help="Run the chosen rows again, finished or not.")
@click.option("--write-docs", is_flag=True, help="Put the suites' tables in docs/benchmarks.md.")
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
    try:
        names = parse_formats([formats])
        run = Work(work.resolve(), Protocol(**protocol))
    except Refusal as refusal:
        raise click.UsageError(str(refusal)) from None

    rows = {suite: [row for name in names for row in SUITES[suite](name)] for suite in suites}
    distinct = dict.fromkeys(row for suite in suites for row in rows[suite])
    chosen = [row for row in distinct if any(fnmatch(row.name, glob) for glob in only)]
    for row in chosen if redo else ():
        run.forget(row)
    for row in chosen:
        click.echo(row.name, err=True)
        if run.result(row) is None:
            run.run(row)
        run.score(row)

    results = {row: result for row in distinct if (result := run.result(row))}
    for suite in suites:
        suite_results = {row: results[row] for row in rows[suite] if row in results}
        if not suite_results:
            continue
        tables = table.render(suite, run.protocol, suite_results)
        click.echo(tables)
        if write_docs:
            table.write_into(ROOT / "docs/benchmarks.md", suite, tables)
    if any("error" in results[row] for row in chosen):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
