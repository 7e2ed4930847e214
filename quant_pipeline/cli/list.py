"""`quant-pipeline list`, which shows the published releases or the watch list."""

import json
from dataclasses import asdict

import click

from quant_pipeline.cli.output import console
from quant_pipeline.store import releases
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import Release


@click.command("list")
@click.argument("model", required=False)
@click.option("--history", is_flag=True, help="Show earlier releases too.")
@click.option("--watched", is_flag=True, help="Validate the watch list and show its entries.")
@click.option("--store", metavar="URL", help="The artifact store: a folder or s3:// URL.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object per line.")
def command(
    model: str | None, history: bool, watched: bool, store: str | None, as_json: bool
) -> None:
    """List the published checkpoints, of MODEL or of every model."""
    artifacts = Store(store)
    if watched:
        _print_watched(artifacts, model, as_json)
        return
    found = releases.all_current(artifacts, model and releases.published_name(artifacts, model))
    if history:
        found = [
            release
            for current in found
            for release in releases.history(artifacts, current.model, current.format)
        ]
    print_releases(artifacts, found, as_json)
    if not found and not as_json:
        console.print(f"Nothing is published in {artifacts.url}.", soft_wrap=True)


def print_releases(store: Store, found: list[Release], as_json: bool) -> None:
    for release in found:
        stored = store.holds(release.stage, release.key)
        if as_json:
            click.echo(json.dumps(asdict(release) | {"stored": stored}))
            continue
        facts = release.facts
        verdicts = ", ".join(f"{name} {verdict}" for name, verdict in facts["engines"].items())
        restores = f" (restores #{release.restores})" if release.restores else ""
        title = f"{release.model}  {release.format}  #{release.number}{restores}"
        console.print(title, style="bold", soft_wrap=True)
        click.echo(f"  revision {release.revision[:12]}, published {release.time}")
        click.echo(f"  {facts['bits']:.2f} bits, KL {facts['kl']:.4f}, {verdicts}")
        for layout, url in release.checkpoints.items():
            click.echo(f"  {layout}: {url if stored else 'its files are gone or damaged'}")


def _print_watched(store: Store, model: str | None, as_json: bool) -> None:
    from quant_pipeline.hub.fetch import model_name
    from quant_pipeline.watch.readiness import missing_here
    from quant_pipeline.watch.survey import load_survey
    from quant_pipeline.watch.watchlist import load_watchlist

    watchlist = load_watchlist()
    entries = watchlist.entries_for(model_name(model)) if model else watchlist.entries
    for entry in entries:
        settings = entry.options | entry.rules.model_dump(exclude_defaults=True)
        name = f"{entry.model}@{entry.revision}" if entry.revision else entry.model
        if as_json:
            click.echo(json.dumps({"model": name, "formats": entry.formats, **settings}))
            continue
        console.print(f"{name}  {', '.join(entry.formats)}", style="bold", soft_wrap=True)
        for setting, value in settings.items():
            click.echo(f"  {setting}: {json.dumps(value, ensure_ascii=False)}")
    if not entries:
        click.echo("No models are watched.", err=True)
    for lack in dict.fromkeys(lack for entry in entries for lack in missing_here(entry)):
        click.echo(f"Warning, on this machine: {lack}", err=True)
    for name, problem in load_survey(store).problems().items():
        click.echo(f"Skipped {name}: {problem}", err=True)
