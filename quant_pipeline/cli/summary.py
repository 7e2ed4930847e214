"""Print the summary at the end of `quant-pipeline run`."""

from collections import defaultdict
from typing import Any, cast

import click
from rich import box
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from quant_pipeline.cli.output import console, print_findings
from quant_pipeline.release.recipe_text import replacement_text
from quant_pipeline.release.report.beyond_kl import position_rows, tool_call_texts
from quant_pipeline.release.report.figures import answers_text, task_rows
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding
from quant_pipeline.schema.result import Result

STATUS_STYLES = {"published": "bold green", "failed": "bold red", "refused": "yellow"}
LOAD_COLUMNS = {
    "first_token_p99_ms": "first token, p99 ms",
    "token_p99_ms": "each token, p99 ms",
    "tokens_per_second": "tokens a second",
    "errors": "errors",
}
MAX_ERRORS = 10


def print_summary(results: list[Result], errors_only: bool) -> None:
    if not errors_only and any(result.status != "refused" for result in results):
        console.print(_table(results))
        for result in results:
            _print_details(result)
    _print_errors(results)


def _table(results: list[Result]) -> Table:
    columns = ("format", "status", "before", "after", "bits", "KL", "engines")
    table = Table(*columns, box=box.SIMPLE_HEAD, collapse_padding=True)
    for result in results:
        table.add_row(
            result.format,
            _status(result),
            *(decimal(size) if size else "" for size in (result.source_bytes, result.bytes)),
            "" if result.bits is None else f"{result.bits:.2f}",
            "" if result.kl is None else f"{result.kl:.4f}",
            "\n".join(f"{engine}: {verdict}" for engine, verdict in result.engines.items()),
        )
    return table


def _status(result: Result) -> Text:
    text = Text("trial" if result.trial else result.status, STATUS_STYLES[result.status])
    errors = {finding.rule for finding in result.findings if finding.severity == "error"}
    undecided = any(finding.rule == rules.TOO_FEW_ITEMS.id for finding in result.findings)
    if undecided and errors <= {rules.GATE_UNDECIDED.id}:
        text.append("\nundecided", "yellow")
    return text


def _print_details(result: Result) -> None:
    """Print a result's paths, commands and measurements. Lines aren't wrapped, to ease copying."""
    lines = {
        **({"replaces": replacement_text(result.replaces)} if result.replaces else {}),
        **result.checkpoints,
        **({"released to": result.output} if result.output and "://" in result.output else {}),
        **{f"serve on {engine}": command for engine, command in result.serve.items()},
        **({"report": result.report} if result.report else {}),
        **({"logs": result.logs} if result.logs and result.status == "failed" else {}),
    }
    notes = [finding for finding in result.findings if finding.severity != "error"]
    if lines or notes:
        console.print(result.format, style="bold")
        for label, text in lines.items():
            console.print(Text(f"  {label}:", "dim"), text, soft_wrap=True)
        if rows := task_rows(cast(Any, result.tasks)):
            table = Table(
                *(Column(label, overflow="fold") for label in rows[0]),
                box=box.SIMPLE_HEAD,
                collapse_padding=True,
            )
            table.columns[0].no_wrap = True
            for row in rows:
                table.add_row(*row.values())
            console.print(table)
        if result.answers:
            console.print(f"  {answers_text(cast(Any, result.answers))}", soft_wrap=True)
        if ranges := position_rows(cast(Any, result.kl_by_position)):
            by_position = ", ".join(f"{row['KL']} at {row['Positions']}" for row in ranges)
            console.print(f"  KL by position: {by_position}.", soft_wrap=True)
        for text in tool_call_texts(cast(Any, result.tool_calls)):
            console.print(f"  {text}", soft_wrap=True)
        if result.routing_changed is not None:
            console.print(f"  {result.routing_changed:.1%} of the routers' choices changed.")
        if result.draft_agreement is not None:
            console.print(
                f"  The MTP layer's draft agrees with the model on {result.draft_agreement:.1%} of "
                f"tokens, and the original's on {result.original_draft_agreement:.1%}.",
                soft_wrap=True,
            )
        for engine, levels in result.load.items():
            console.print(_load_table(engine, levels))
            if original := result.original_load.get(engine):
                console.print(_load_table("the original", original))
            if ratio := result.speed_up.get(engine):
                console.print(
                    f"  Peak throughput per GPU on {engine} is {ratio:g} times the original's."
                )
        print_findings(notes)
        console.print()


def _load_table(engine: str, levels: list[dict[str, Any]]) -> Table:
    table = Table(f"{engine}, requests at once", *LOAD_COLUMNS.values(), box=box.SIMPLE_HEAD)
    for level in levels:
        figures = (level[name] for name in ("concurrency", *LOAD_COLUMNS))
        table.add_row(*("" if figure is None else f"{figure:g}" for figure in figures))
    return table


def _print_errors(results: list[Result]) -> None:
    """Print the errors to standard error. One that stops several formats is printed once."""
    formats_by_error: dict[tuple[str, Finding], list[str]] = defaultdict(list)
    for result in results:
        errors = [finding for finding in result.findings if finding.severity == "error"]
        for error in errors[:MAX_ERRORS]:
            formats_by_error[result.status, error].append(result.format)
    for (status, error), formats in formats_by_error.items():
        which = f" {', '.join(formats)}" if len(formats) < len(results) else ""
        where = "" if error.rule == rules.REQUEST.id else f"[{error.rule}] {error.subject}: "
        message = f"{status.capitalize()}{which}: {where}{error.message}\n{error.fix}"
        click.echo(message.rstrip(), err=True)
