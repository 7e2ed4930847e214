"""`quant-pipeline ui`, which starts the Dagster UI and daemon on the command line's history."""

import os
import signal
import socket
import subprocess
import sys

import click

from quant_pipeline.errors import Refusal

HOST = "127.0.0.1"


@click.command("ui")
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    default=3000,
    show_default=True,
    help="The port of the UI.",
)
def command(port: int) -> None:
    """Start the Dagster UI and its daemon, with the same run history as `run`."""
    from quant_pipeline.assets.partitions import DEMO_MODEL, add_model
    from quant_pipeline.instance import WORKSPACE, instance_folder, open_instance

    _refuse_taken_port(port)
    reports = _serve_reports()  # noqa: F841 (garbage collection would close its pipe)
    with open_instance() as instance:
        add_model(instance, DEMO_MODEL)
    click.echo(f"Starting the UI at http://{HOST}:{port}/asset-groups. Ctrl-C stops it.")

    # Dagster stops its children with SIGINT, which a shell's background jobs ignore by default.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    arguments = ["dev", "--workspace", str(WORKSPACE), "--host", HOST, "--port", str(port)]
    environment = {
        # While a calibration takes every core, a launch can outlast Dagster's usual minute.
        "DAGSTER_GRPC_TIMEOUT_SECONDS": "600",
        **os.environ,
        "DAGSTER_HOME": str(instance_folder()),
    }
    python = [sys.executable, "-W", "ignore:Function `dev_command`", "-m", "dagster"]
    os.execve(sys.executable, [*python, *arguments, "--log-level", "error"], environment)


def _serve_reports() -> "subprocess.Popen[bytes]":
    """Start the report server under a watchdog that stops it when this process ends.

    Dagster replaces this process and inherits the watchdog's pipe, so that holds even on `kill -9`.
    """
    from quant_pipeline.process import watchdog
    from quant_pipeline.release.report.server import listen

    listen().server_close()  # This refuses a port that is already in use.
    python = [sys.executable, "-P"]
    command = [*python, watchdog.__file__, *python, "-m", "quant_pipeline", "reports"]
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, start_new_session=True)
    assert process.stdin
    os.set_inheritable(process.stdin.fileno(), True)
    return process


def _refuse_taken_port(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        cause = f"Port {port} can't be used: {os.strerror(error.errno or 0)}."
        raise Refusal(cause, "Choose another with --port.") from None
