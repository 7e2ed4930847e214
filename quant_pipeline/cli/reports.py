"""`quant-pipeline reports`, which serves the reports that the Dagster UI links to."""

import click

from quant_pipeline.release.report.server import base_url, listen


@click.command("reports")
def command() -> None:
    """Serve the stored reports that the Dagster UI links to.

    `quant-pipeline ui` starts this server itself. Run it next to any other Dagster deployment.
    """
    with listen() as server:
        click.echo(f"The UI's links to reports, which start with {base_url()}, now work.")
        server.serve_forever()
