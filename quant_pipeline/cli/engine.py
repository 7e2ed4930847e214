"""`quant-pipeline engine`, which installs a vLLM or an SGLang that runs on a CPU."""

import shlex
from pathlib import Path

import click

from quant_pipeline.fs.home import home
from quant_pipeline.serving.cpu_engines import CPU_ENGINES
from quant_pipeline.serving.install import install
from quant_pipeline.serving.launcher import launcher_variable

CHOICES = {engine.name: engine for engine in CPU_ENGINES.values()}


@click.group("engine")
def command() -> None:
    """Install an inference engine for testing checkpoints on this machine."""


@command.command("install")
@click.argument("name", type=click.Choice(list(CHOICES), case_sensitive=False))
@click.option(
    "--into",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The folder to install into. The default is engines/NAME in the home folder.",
)
def install_command(name: str, into: Path | None) -> None:
    """Install an engine that runs on a CPU, and print the `export` line that selects it."""
    engine = CHOICES[name]
    folder = (into or home() / "engines" / name).expanduser().absolute()
    click.echo(f"Installing {name} in {folder}. It takes about {engine.megabytes} MB.", err=True)
    install(engine, folder)
    click.echo(f"export {launcher_variable(engine.engine)}={shlex.quote(str(folder))}")
