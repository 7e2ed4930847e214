"""`quant-pipeline ui`: the Dagster UI and daemon, on the command line's history."""

import os
import signal
import socket
import subprocess
import sys

import click

from quant_pipeline.errors import Refusal

HOST = "127.0.0.1"


@click.command("ui")
@click.option("--port", type=click.IntRange(1, 65535), default=3000, show_default=True)
def command(port: int) -> None:
    """Open the Dagster UI and its daemon, on the same history as `run`."""
    from quant_pipeline.assets.partitions import DEMO_MODEL, add_model
    from quant_pipeline.instance import WORKSPACE, instance_folder, open_instance

    _refuse_taken_port(port)
    reports = _serve_reports()  # noqa: F841 (collecting it would close the pipe)
    with open_instance() as instance:
        add_model(instance, DEMO_MODEL)
    click.echo(f"Starting the UI at http://{HOST}:{port}/asset-groups. Ctrl-C stops it.")

    # A shell's background jobs inherit an ignored SIGINT, which is how Dagster stops its children.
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
    """Until this process ends, even by `kill -9`: Dagster inherits the watchdog's pipe."""
    from quant_pipeline.process import watchdog
    from quant_pipeline.release.report.server import listen

    listen().server_close()  # Refuses a port that is taken.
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
