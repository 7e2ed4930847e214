"""`quant-pipeline gc`: remove artifacts that nothing needs."""

import json
import time
from dataclasses import asdict

import click
from rich.filesize import decimal

from quant_pipeline.cli.output import console
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.garbage import collect_garbage


@click.command("gc")
@click.option("--dry-run", is_flag=True, help="Show what would be removed, and remove nothing.")
@click.option(
    "--older-than",
    "days",
    type=click.FloatRange(min=0),
    default=7,
    show_default=True,
    metavar="DAYS",
    help="Keep artifacts that a run has used within this many days.",
)
@click.option(
    "--keep",
    type=click.IntRange(min=0),
    default=2,
    show_default=True,
    metavar="N",
    help="How many earlier checkpoints of each model and format to keep for `rollback`.",
)
@click.option(
    "--keep-codes",
    is_flag=True,
    help="Also keep published models' calibration and search results.",
)
@click.option("--store", metavar="URL", help="The artifact store: a folder or s3:// URL.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each removal.")
def command(
    dry_run: bool, days: float, keep: int, keep_codes: bool, store: str | None, as_json: bool
) -> None:
    """Remove artifacts that are neither published nor in use."""
    from quant_pipeline.instance import open_instance
    from quant_pipeline.resources.liveness import oldest_live_start

    with open_instance() as instance:
        # A run in progress may need any artifact that it has used, however long ago it began.
        unused_since = min(time.time() - days * 86400, oldest_live_start(instance))
    removals = collect_garbage(Store(store), unused_since, keep, dry_run, keep_codes)
    for garbage in removals:
        line = f"{decimal(garbage.bytes):>9}  {garbage.kind:<10}  {garbage.place}"
        click.echo(json.dumps({**asdict(garbage), "removed": not dry_run}) if as_json else line)
    if not as_json:
        size = decimal(sum(garbage.bytes for garbage in removals))
        console.print(f"{'Would remove' if dry_run else 'Removed'} {len(removals)}, up to {size}.")
