"""The options that `run` and `plan` share, generated from `request.Options`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import click

from quant_pipeline.formats import ALL, FORMATS
from quant_pipeline.schema.request import Options, flag, parse_formats

if TYPE_CHECKING:
    from quant_pipeline.watch.entries import Watchlist

DEFAULT_FORMAT = "nvfp4"
METAVARS = {
    "engine": "E[,E...]",
    "calibration": "SOURCE",
    "evaluation": "SOURCE",
    "column": "NAME",
    "exclude": "GLOB",
    "layer": "WHICH=FORMAT",
    "like": "CHECKPOINT",
    "concurrency": "N[,N...]",
    "bits": "B",
    "active_bits": "B",
    "max_kl": "K",
    "gpu": "GPU",
    "engine_arg": "ARGS",
    "adapter": "DIR",
    "device": "DEVICE",
    "task": "NAME[,NAME...]",
    "task_path": "DIR",
    "min_recovery": "PERCENT",
    "max_length_increase": "PERCENT",
}
# The sections of --help, as in docs/command-line.md. Any other option is listed last.
GROUPS = {
    "What to make": "format layer like method fold exclude dequantize kv_cache rotate "
    "trust_remote_code recipe",
    "Deployment": "engine gpu tp ep context engine_arg adapter",
    "Calibration data": "calibration column samples length evaluation",
    "Mixed precision": "bits active_bits max_kl scorer",
    "Load test": "require_ran concurrency max_first_token_ms max_token_ms min_tokens_per_second "
    "compare_original original_tp",
    "Tasks and answers": "task task_path task_limit task_repeats task_chat min_recovery answers "
    "answer_tokens max_length_increase",
    "Where things go": "device ignore_estimates store output public trial promote as_json",
}


class GroupedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (option for option in self.get_params(ctx) if isinstance(option, click.Option))
        records = {option.name: row for option in options if (row := option.get_help_record(ctx))}
        sections = {title: [*map(records.pop, names.split())] for title, names in GROUPS.items()}
        for title, rows in (sections | {"Other": [*records.values()]}).items():
            with formatter.section(title):
                formatter.write_dl(rows)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Print the examples without wrapping them, so that they can be copied."""
        formatter.write(f"\n{self.epilog}" if self.epilog else "")


@dataclass(frozen=True)
class Invocation:
    """A command as it was typed. Nothing in it has been validated."""

    # This is empty if --recipe supplies the model.
    model: str
    format: tuple[str, ...]
    # Only the options that were typed, so that the watch list can supply the rest.
    options: dict[str, Any]
    store: str | None
    recipe: Path | None
    as_json: bool

    @property
    def typed_formats(self) -> list[str]:
        return parse_formats(self.format) if self.format else []

    def default_formats(self, watchlist: "Watchlist") -> list[str]:
        """Return the formats to make without --format: the watched ones, or else the default."""
        from quant_pipeline.hub.fetch import model_name

        entries = watchlist.entries_for(model_name(self.model))
        watched = dict.fromkeys(format for entry in entries for format in entry.formats)
        return list(watched) or [DEFAULT_FORMAT]


def run_options(function: Callable[..., None]) -> Callable[..., None]:
    """Give a command the model argument and every option, gathered into one `Invocation`.

    Options that only this command has are passed as keyword arguments after the `Invocation`.
    """

    @functools.wraps(function)
    def gather(
        model: str | None,
        format: tuple[str, ...],
        store: str | None,
        recipe: Path | None,
        as_json: bool,
        **options: Any,
    ) -> None:
        extra = {name: options.pop(name) for name in options.keys() - Options.model_fields.keys()}
        typed = typed_options(options)
        if model is None and recipe is None:
            raise click.UsageError("Missing argument 'MODEL'.")
        function(Invocation(model or "", format, typed, store, recipe, as_json), **extra)

    parameters = [
        click.argument("model", required=False),
        click.option(
            "--format",
            multiple=True,
            metavar="F[,F...]",
            help=f"The formats to make: {', '.join(FORMATS)}. `all` stands for {', '.join(ALL)}.  "
            f"[default: that of --like, the watch list's, or {DEFAULT_FORMAT}]",
        ),
        *map(option_for, Options.model_fields),
        click.option("--store", metavar="URL", help="The artifact store: a folder or s3:// URL."),
        click.option(
            "--recipe",
            type=click.Path(path_type=Path),
            metavar="FILE",
            help="Reproduce a release from its recipe.yaml. MODEL is then optional.",
        ),
        click.option("--json", "as_json", is_flag=True, help="Print one JSON object per format."),
    ]
    command: Callable[..., None] = gather
    for parameter in reversed(parameters):
        command = parameter(command)
    return command


def typed_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if _was_typed(name, value)}


def _was_typed(name: str, value: Any) -> bool:
    """Tell a typed option from an omitted one. An omitted `--x/--no-x` is None, not false."""
    has_no_form = Options.model_fields[name].annotation == bool | None
    return value is not None if has_no_form else value not in (None, False, ())


def option_for(name: str, help: str | None = None) -> Callable[..., Any]:
    """Build a click option. Values stay strings, because `Options` does all the validation."""
    field = Options.model_fields[name]
    if field.annotation is bool:
        return click.option(flag(name), is_flag=True, help=field.description)
    if field.annotation == bool | None:
        both = f"{flag(name)}/{flag(f'no_{name}')}"
        return click.option(both, default=None, help=field.description)
    if name == "output":
        return click.option(flag(name), type=click.Path(), metavar="WHERE", help=field.description)
    many = get_origin(field.annotation) is list
    default = ",".join(map(str, field.default)) if many else field.default
    return click.option(
        flag(name),
        multiple=many,
        metavar=METAVARS.get(name) or "|".join(_choices(field.annotation)) or "N",
        help=help
        or (
            f"{field.description}  [default: {default}]"
            if default and name != "engine"
            else field.description
        ),
    )


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for member in get_args(annotation) for choice in _choices(member)]
