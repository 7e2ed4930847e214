"""`quant-pipeline plan`: rehearse a run and say what it would take, without fetching weights."""

import sys
from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING

import click
from rich import box
from rich.filesize import decimal
from rich.table import Table

from quant_pipeline.cli.options import GroupedCommand, Invocation, run_options
from quant_pipeline.cli.output import console, json_lines, print_findings
from quant_pipeline.errors import Refusal
from quant_pipeline.preflight.estimator.machines import GPUS
from quant_pipeline.release.report.figures import evidence_text
from quant_pipeline.schema import rules

if TYPE_CHECKING:
    from quant_pipeline.cli.forecast import Forecast


@click.command("plan", cls=GroupedCommand)
@click.option(
    "--calibrate-on",
    metavar="[Nx]GPU",
    help=f"Estimate for another machine, such as h100 or 8xh100: {', '.join(GPUS)}.",
)
@run_options
def command(invocation: Invocation, calibrate_on: str | None) -> None:
    """Rehearse a run on a small twin of MODEL, and estimate its size, memory, disk and time.

    No weights are fetched. MODEL may also be a folder that holds only a config.json.
    """
    from quant_pipeline.cli.forecast import forecast
    from quant_pipeline.resources.services import local_services

    if invocation.recipe:
        raise Refusal("`plan` takes no --recipe.", "Give it the recipe's model and options.")
    forecasts = []
    with json_lines() as emit:
        services = local_services(invocation.store)
        for format in invocation.formats:
            forecasts.append(
                forecast(services, invocation.model, format, invocation.options, calibrate_on)
            )
            if invocation.as_json:
                emit(asdict(forecasts[-1]))
    for each in forecasts:
        if each.status == "refused":
            _print_refusal(each)
        elif not invocation.as_json:
            _print_forecast(each)
    sys.exit(2 if any(each.status == "refused" for each in forecasts) else 0)


def _print_refusal(forecast: "Forecast") -> None:
    for error in forecast.findings:
        if error.severity == "error":
            where = "" if error.rule == rules.REQUEST.id else f"[{error.rule}] {error.subject}: "
            click.echo(f"Refused {forecast.format}: {where}{error.message}\n{error.fix}", err=True)


def _print_forecast(forecast: "Forecast") -> None:
    title = f"{forecast.model} as {forecast.format}: the rehearsal passed"
    for one in forecast.findings:
        if one.rule == rules.RESOURCES.id and one.severity == "warning":
            title += f", but `run` would be refused on {one.subject}"
            break
    console.print(title, style="bold")
    layers = Table("layers", "count", "shape", "becomes", box=box.SIMPLE_HEAD)
    layers.columns[0].overflow = "fold"
    for row in forecast.layers:
        fate = f"left: {row['left']}" if row["left"] else row["pinned"] or forecast.scheme
        name = row["name"]
        if sum(other["name"] == name for other in forecast.layers) > 1:
            name = name.replace("*", f"[{_ranges(row['layers'])}]", 1)
        layers.add_row(name, f"{row['count']:,}", "{} x {}".format(*row["shape"]), fate)
    console.print(layers)

    lines = Table.grid(padding=(0, 2))
    least = "at least " if forecast.size_is_minimum else ""
    sizes = f"{decimal(forecast.source_bytes)} -> {least}{decimal(forecast.bytes)}"
    lines.add_row("size", f"{sizes}, at {forecast.bits:.2f} bits a weight")
    lines.add_row("disk", f"about {decimal(forecast.disk_bytes)}, besides the source")
    if forecast.memory_bytes:
        where = f"each GPU ({forecast.device})" if forecast.device_bytes else forecast.device
        stages = (
            f"{name} {_duration(time)}" for name, time in forecast.stage_seconds.items() if time
        )
        lines.add_row("memory", f"about {decimal(forecast.memory_bytes)} on {where}")
        lines.add_row(
            "time",
            f"roughly {_duration(forecast.seconds)}, besides the download and any server's test",
        )
        lines.add_row("", ", ".join(stages))
    if forecast.device_bytes:
        lines.add_row("", "These are projections, which no GPU has confirmed.")
    for engine, verdict in forecast.engines.items():
        outlook = f"at best `{verdict['verdict']}`, as {verdict['why']}"
        lines.add_row(engine, f"{verdict['layout']} layout; {outlook}")
        if verdict["twin"] in ("ran", "emulated"):
            lines.add_row("", f"The twin got `{verdict['twin']}`. {evidence_text(verdict)}")
    console.print(lines)
    print_findings(forecast.findings)
    console.print()


def _ranges(numbers: list[int]) -> str:
    """`0-2,5` for [0, 1, 2, 5]."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda x: x[1] - x[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} seconds"
