"""`quant-pipeline rollback`: publish an earlier checkpoint again."""

import click

from quant_pipeline.cli.list import print_releases
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.formats import parse_format
from quant_pipeline.release.delivery.following import follow_pointer
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import Release, history, published_name, publishing, roll_back
from quant_pipeline.watch import webhook
from quant_pipeline.watch.watchlist import load_watchlist


@click.command("rollback")
@click.argument("model")
@click.option("--format", required=True, metavar="F", help="The format whose pointer moves.")
@click.option(
    "--to",
    "number",
    type=int,
    metavar="N",
    help="The release to restore, by its number in `list --history`.",
)
@click.option("--store", metavar="URL", help="The artifact store: a folder or s3:// URL.")
@click.option("--json", "as_json", is_flag=True, help="Print the new release as JSON.")
def command(model: str, format: str, number: int | None, store: str | None, as_json: bool) -> None:
    """Publish MODEL's previous checkpoint again.

    A watched model keeps that checkpoint until its next change.
    """
    artifacts = Store(store)
    model, format = published_name(artifacts, model), parse_format(format)
    with publishing(artifacts, model, format):
        release = roll_back(artifacts, model, format, number)
        print_releases(artifacts, [release], as_json)
        if webhook.is_configured():
            try:
                webhook.post(webhook.release_event("rolled_back", release))
            except Unavailable as error:
                click.echo(f"The pointer has moved. {error}", err=True)
        _deliver_again(artifacts, release)


def _deliver_again(store: Store, release: Release) -> None:
    """Deliver the restored release to the output in its watch-list entry, if it has one."""
    try:
        watchlist = load_watchlist()
    except Refusal as error:  # A broken watch list must not prevent a rollback.
        return click.echo(f"The pointer has moved, but no output has. {error}", err=True)
    try:
        if url := follow_pointer(store, release, watchlist):
            click.echo(f"Released to {url}.", err=True)
        elif output := history(store, release.model, release.format)[-2].request.get("output"):
            click.echo(f"Only the pointer has moved, and not the copy in {output}.", err=True)
    except Refusal as refusal:
        number = release.restores or release.number
        again = f"The sensor then delivers it, as does `rollback --to {number}`."
        cause = f"The pointer has moved, but no output has. {refusal.cause}"
        raise Refusal(cause, f"{refusal.fix} {again}") from None
    return None
