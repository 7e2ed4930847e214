"""`quant-pipeline reports`: the server that the UI's links to reports lead to."""

import click

from quant_pipeline.release.report.server import base_url, listen


@click.command("reports")
def command() -> None:
    """Serve the stored reports. `ui` does so by itself, and other Dagster deployments need this."""
    with listen() as server:
        click.echo(f"The UI's links to reports, which start with {base_url()}, now work.")
        server.serve_forever()
