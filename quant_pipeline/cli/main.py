"""The `quant-pipeline` command. Each subcommand is imported only when it is called."""

import atexit
import gc
import importlib
import os
import sys
from typing import Any

import click

from quant_pipeline.devices.faults import explain_machine_faults
from quant_pipeline.errors import Refusal

# Each subcommand's summary for --help. The subcommand itself is `command` in cli/NAME.py.
COMMANDS = {
    "run": "Quantize a model, test the checkpoint and publish it.",
    "plan": "Rehearse a run and estimate its size, memory, disk and time.",
    "check": "Find the faults in anyone's quantized checkpoint.",
    "data": "Show the calibration data that a run would use.",
    "engine": "Install an inference engine for testing checkpoints.",
    "compare": "Compare a model's releases, and anyone's checkpoints of it.",
    "list": "List the published checkpoints.",
    "rollback": "Publish an earlier checkpoint again.",
    "gc": "Remove stored artifacts that are no longer needed.",
    "ui": "Start the Dagster UI and its daemon.",
    "reports": "Serve the reports for your own Dagster deployment.",
}

# Libraries read these when first imported. The user's own settings take precedence.
LIBRARY_SETTINGS = {
    "DAGSTER_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
    # Use huge pages for torch's large tensors. Without them, page faults take a third of the time
    # that a CPU spends on the logits.
    "THP_MEM_ALLOC_ENABLE": "1",
    # Limit oneDNN's cache of compiled kernels. It keeps one for each matmul shape, and each
    # expert's token count is a new shape.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128",
    "LRU_CACHE_CAPACITY": "128",
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return importlib.import_module(f"quant_pipeline.cli.{cmd_name}").command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        for name, value in LIBRARY_SETTINGS.items():
            os.environ.setdefault(name, value)
        # At the default threshold, garbage collection takes a fifth of torch's import time.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)  # Collecting the libraries' objects would delay the exit.
        try:
            with explain_machine_faults():
                return super().invoke(ctx)
        except Refusal as refusal:
            click.echo(f"Refused: {refusal.cause}\n{refusal.fix}", err=True)
            sys.exit(2)
        except KeyboardInterrupt:
            click.echo("\nAborted. Finished work is kept.", err=True)
            sys.exit(130)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="quant-pipeline")
def main() -> None:
    """Quantize open language models, and publish only checkpoints that pass their checks.

    Exit status: 0 success, 1 a check failed, 2 the request was refused, 130 interrupted.
    """
