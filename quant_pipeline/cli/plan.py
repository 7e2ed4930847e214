"""`quant-pipeline plan`, which rehearses a run and prints a forecast without fetching weights."""

import json
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

import click
from rich import box
from rich.filesize import decimal
from rich.table import Table

from quant_pipeline.cli.options import DEFAULT_FORMAT, GroupedCommand, Invocation, run_options
from quant_pipeline.cli.output import console, print_findings, reserved_stdout
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import parse_format
from quant_pipeline.preflight.estimator.machines import GPUS, Machine, parse_machine
from quant_pipeline.process.progress import show_progress
from quant_pipeline.release.report.figures import evidence_text
from quant_pipeline.schema import rules

if TYPE_CHECKING:
    from quant_pipeline.preflight.forecast import Forecast
    from quant_pipeline.schema.facts import RecipeFacts
    from quant_pipeline.schema.request import Request
    from quant_pipeline.stages.services import Services

# Receives the resolved request and its layers, before the slower rehearsal and estimate.
OnAssessed = Callable[["Request", "RecipeFacts"], None]


@click.command("plan", cls=GroupedCommand)
@click.option(
    "--calibrate-on",
    metavar="[Nx]GPU",
    help=f"Estimate for another machine, such as h100 or 8xh100. The GPUs are {', '.join(GPUS)}.",
)
@run_options
def command(invocation: Invocation, calibrate_on: str | None) -> None:
    """Rehearse a run on a small twin of MODEL, and estimate its size, memory, disk and time.

    No weights are fetched. MODEL may also be a folder that holds only a config.json.
    """
    from quant_pipeline.resources.services import local_services

    is_refused = False
    with reserved_stdout() as stdout, show_progress():

        def show_layers(request: "Request", facts: "RecipeFacts") -> None:
            if not invocation.as_json:
                with redirect_stdout(stdout):
                    _print_layers(request, facts)

        services = local_services(invocation.store)
        for result in _forecasts(services, invocation, calibrate_on, show_layers):
            if invocation.as_json:
                print(json.dumps(asdict(result)), file=stdout, flush=True)
            if result.status == "refused":
                is_refused = True
                _print_refusal(result)
            elif not invocation.as_json:
                with redirect_stdout(stdout):
                    _print_forecast(result)
    sys.exit(2 if is_refused else 0)


def _forecasts(
    services: "Services", invocation: Invocation, calibrate_on: str | None, on_assessed: OnAssessed
) -> Iterator["Forecast"]:
    """Yield a forecast for each format that the command names, or that its recipe is for."""
    try:
        model, formats, options = _what_to_plan(services, invocation)
    except Refusal as refusal:
        yield _refused(invocation.model, ",".join(invocation.format) or DEFAULT_FORMAT, refusal)
        return
    recorded = options.keys() - invocation.options.keys()
    for format in formats:
        yield forecast(services, model, format, options, calibrate_on, True, on_assessed, recorded)


def _what_to_plan(
    services: "Services", invocation: Invocation
) -> tuple[str, list[str], dict[str, Any]]:
    """Return the model, the formats and the options, given any --recipe or --like."""
    from quant_pipeline.cli.remake import recipe_request, refuse_other_recipe
    from quant_pipeline.hub.names import is_on_hub
    from quant_pipeline.release.recipe_file import read_recipe
    from quant_pipeline.schema.request import parse_options
    from quant_pipeline.stages.resolve import pin_model, read_like

    model, typed, watchlist = invocation.model, invocation.options, services.watchlist
    if path := invocation.recipe:
        refuse_other_recipe(recipe := read_recipe(path), invocation)
        # A folder with only a config has none of the files that the recipe's revision covers.
        is_config = model and (hub := _for_model(services, model).hub) is not services.hub
        instead = hub.resolve(model) if is_config else None
        source, options = recipe_request(recipe, path, model or None, typed, watchlist, instead)
        model = f"{source.name}@{source.revision}" if is_on_hub(source.name) else source.name
        recorded = options.model_dump(exclude_unset=True, exclude_none=True)
        return model, [parse_format(recipe.format)], recorded
    if "like" in typed and not invocation.format:
        services = _for_model(services, model)
        config = services.hub.fetch_config(pin_model(services, model, None, DEFAULT_FORMAT))
        return model, [read_like(parse_options(typed), config).format], typed
    return model, invocation.typed_formats or invocation.default_formats(watchlist), typed


def _for_model(services: "Services", model: str) -> "Services":
    from quant_pipeline.hub.fetch import model_name
    from quant_pipeline.preflight.forecast import ConfigOnlyHub, holds_only_a_config

    is_config = holds_only_a_config(model_name(model))
    return replace(services, hub=ConfigOnlyHub()) if is_config else services


def _refused(model: str, format: str, refusal: Refusal) -> "Forecast":
    from quant_pipeline.preflight.forecast import Forecast

    reason = rules.REQUEST.error(model, refusal.cause, refusal.fix)
    return Forecast(model, format, "refused", [reason])


def forecast(
    services: "Services",
    model: str,
    format: str,
    options: Mapping[str, Any],
    calibrate_on: str | None = None,
    with_costs: bool = True,
    on_assessed: OnAssessed = lambda request, facts: None,
    recorded: Collection[str] = (),
) -> "Forecast":
    """Rehearse here, and forecast the run on this machine or on the one `calibrate_on` names.

    `recorded` names the options that come from a `recipe.yaml`.
    """
    try:
        rented = None if calibrate_on is None else parse_machine(calibrate_on)
        return _rehearse_and_forecast(
            services, model, format, options, rented, with_costs, on_assessed, recorded
        )
    except Refusal as refusal:
        return _refused(model, format, refusal)


def _rehearse_and_forecast(
    services: "Services",
    model: str,
    format: str,
    options: Mapping[str, Any],
    rented: Machine | None,
    with_costs: bool,
    on_assessed: OnAssessed,
    recorded: Collection[str],
) -> "Forecast":
    from quant_pipeline.data.default import with_default_data
    from quant_pipeline.devices.gpus import visible_gpus
    from quant_pipeline.hub.fetch import weights_bytes
    from quant_pipeline.preflight.forecast import ConfigOnlyHub, forecast_run
    from quant_pipeline.preflight.mistakes import refuse_mistakes
    from quant_pipeline.process.fork_server import warm_up
    from quant_pipeline.release.publish import refuse_unusable_output
    from quant_pipeline.schema.facts import facts_of
    from quant_pipeline.schema.request import parse_options
    from quant_pipeline.stages.rehearsal import assess_request, rehearse_request
    from quant_pipeline.stages.resolve import pin_model, start_chain
    from quant_pipeline.tasks.evaluate import fitting_cap, list_tasks
    from quant_pipeline.watch.recipes import DEFAULT_SIZE, with_watched_options

    services = _for_model(services, model)
    config_only = isinstance(services.hub, ConfigOnlyHub)
    if rented and not visible_gpus():  # --device then describes the rented machine, not this one.
        options = {**options, "device": "cpu"}
    source = pin_model(services, model, None, format)
    chain = start_chain(services, source, format, options, recorded)
    entry = services.watchlist.entry_for(chain.request.model, format)
    if rented:  # The rented machine would use a GPU's default amount of calibration data.
        given = parse_options(with_watched_options(format, options, entry))
        samples, length = DEFAULT_SIZE["cuda"]
        size = {"samples": given.samples or samples, "length": given.length or length}
        request = chain.request.model_copy(update=size)
        if "calibration" not in given.model_fields_set:
            config = services.hub.fetch_config(chain.model)
            request = with_default_data(request, config, "cuda", int(rented.memory))
        chain = replace(chain, request=request)
    request, config = chain.request, services.hub.fetch_config(chain.model)
    refuse_mistakes(request, config, services.launchers)
    # Checking that the prompts fit the context needs the tokenizer.
    tasks = list_tasks(request, None if config_only else config)
    if not config_only:
        fitting_cap(request, config)
    if "://" not in str(request.output):  # Checking a remote output would write to it.
        refuse_unusable_output(services.store, request, entry)
    assessment = assess_request(services, chain)
    on_assessed(request, facts_of({assessment.stage: assessment.outcome})["recipe"])
    if with_costs:
        warm_up()  # The estimator's process can import its libraries during the rehearsal.
    rehearsal = rehearse_request(services, chain, assessment)
    outcomes = {artifact.stage: artifact.outcome for artifact in (assessment, rehearsal)}
    return forecast_run(
        request,
        config,
        outcomes,
        tasks,
        services.launchers,
        source_bytes=None if config_only else weights_bytes(chain.model),
        rented=rented,
        with_costs=with_costs,
    )


def _print_refusal(forecast: "Forecast") -> None:
    for error in forecast.findings:
        if error.severity == "error":
            where = "" if error.rule == rules.REQUEST.id else f"[{error.rule}] {error.subject}: "
            click.echo(f"Refused {forecast.format}: {where}{error.message}\n{error.fix}", err=True)


def _print_layers(request: "Request", facts: "RecipeFacts") -> None:
    from quant_pipeline.preflight.forecast import scheme_text
    from quant_pipeline.schema.spec import QuantSpec

    spec = QuantSpec.from_json(facts["recipe"])
    scheme = scheme_text(spec)
    data = f"calibrated on {request.samples} x {request.length} tokens"
    recipe = [
        f"by {spec.method}",
        "without calibration data" if spec.data_free else data,
        *([f"within {request.bits:g} bits per weight"] if request.bits else []),
        *([f"within {request.active_bits:g} active bits"] if request.active_bits else []),
        *([f"within a KL of {request.max_kl:g}"] if request.max_kl else []),
        *([f"rotated in blocks of {spec.rotate}"] if spec.rotate else []),
        *([f"with an {request.kv_cache} KV cache"] if request.kv_cache else []),
        f"for {' and '.join(facts['layouts'])}",
    ]
    console.print(f"{request.model} as {request.format}", style="bold")
    console.print(", ".join(recipe))
    if request.like:
        console.print(f"like {request.like}: {request.spelled_out}", soft_wrap=True)
    layers = Table("layers", "count", "shape", "becomes", box=box.SIMPLE_HEAD)
    layers.columns[0].overflow = "fold"
    for row in facts["layers"]:
        fate = f"left: {row['left']}" if row["left"] else row["pinned"] or scheme
        if reason := row.get("as_released"):
            fate = f"as released, in {fate}: {reason}"
        name = row["name"]
        if sum(other["name"] == name for other in facts["layers"]) > 1:
            name = name.replace("*", f"[{_ranges(row['layers'])}]", 1)
        layers.add_row(name, f"{row['count']:,}", "{} x {}".format(*row["shape"]), fate)
    console.print(layers)


def _print_forecast(forecast: "Forecast") -> None:
    title = f"{forecast.model} as {forecast.format}: the rehearsal passed"
    for finding in forecast.findings:
        if finding.rule == rules.RESOURCES.id and finding.severity == "warning":
            title += f", but `run` would be refused on {finding.subject}"
            break
    console.print(title, style="bold")
    lines = Table.grid(padding=(0, 2))
    least = "at least " if forecast.size_is_minimum else ""
    sizes = f"{decimal(forecast.source_bytes)} -> {least}{decimal(forecast.bytes)}"
    lines.add_row("size", f"{sizes}, at {forecast.bits:.2f} bits per weight")
    lines.add_row(
        "disk", f"about {decimal(forecast.disk_bytes)}, besides the source and any --output"
    )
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
        if verdict["twin"] in ("ran", "emulated", "loaded"):
            lines.add_row("", f"The twin got `{verdict['twin']}`. {evidence_text(verdict)}")
    console.print(lines)
    print_findings(forecast.findings)
    console.print()


def _ranges(numbers: list[int]) -> str:
    """Format numbers as ranges, such as `0-2,5` for [0, 1, 2, 5]."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda x: x[1] - x[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} seconds"
