"""`quant-pipeline list`, which shows the published releases or the watch list."""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any

import click

from quant_pipeline.cli.output import console
from quant_pipeline.errors import Refusal
from quant_pipeline.release.delivery.following import watched_request
from quant_pipeline.release.delivery.outputs import is_delivered
from quant_pipeline.release.recipe_text import recipe_flags
from quant_pipeline.schema.output_names import output_for
from quant_pipeline.schema.request import Request
from quant_pipeline.store import releases
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import Release
from quant_pipeline.watch.deadlines import THREADS
from quant_pipeline.watch.entries import Watchlist
from quant_pipeline.watch.survey import load_survey
from quant_pipeline.watch.trouble import trouble_in
from quant_pipeline.watch.watchlist import load_watchlist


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
    outputs = _outputs(artifacts, found)
    if history:
        found = [
            release
            for current in found
            for release in releases.history(artifacts, current.model, current.format)
        ]
    print_releases(artifacts, found, as_json, outputs)
    if not found and not as_json:
        subject = f"Nothing of {model}" if model else "Nothing"
        console.print(f"{subject} is published in {artifacts.url}.", soft_wrap=True)


def _outputs(store: Store, found: list[Release]) -> dict[tuple[str, int], Any]:
    """Compare each current release with its output. The keys are a release's key and number."""
    try:
        watchlist = load_watchlist()
    except Refusal as mistake:
        click.echo(f"The watched outputs are unknown. {mistake}", err=True)
        return {}
    with ThreadPoolExecutor(THREADS) as pool:
        states = pool.map(partial(_output_state, store, watchlist), found)
        return {(each.key, each.number): state for each, state in zip(found, states, strict=True)}


def _output_state(store: Store, watchlist: Watchlist, release: Release) -> dict[str, Any] | None:
    """Describe the watched output, or else the `--output` of the run that made the release."""
    request = watched_request(release, watchlist) or Request.from_stored(release.request)
    if not request.output:
        return None
    state = {"url": output_for(request.output, release.model, release.format)}
    try:
        return state | {"in_step": is_delivered(store, request, release), "problem": None}
    except Refusal as refusal:
        return state | {"in_step": False, "problem": refusal.cause}


def print_releases(
    store: Store,
    found: list[Release],
    as_json: bool,
    outputs: Mapping[tuple[str, int], Any] | None = None,
) -> None:
    for release in found:
        stored = store.holds(release.stage, release.key)
        recipe = recipe_flags(Request.from_stored(release.request))
        output = (outputs or {}).get((release.key, release.number))
        if as_json:
            more = {"stored": stored, "recipe": recipe, "output": output}
            click.echo(json.dumps(asdict(release) | more))
            continue
        facts = release.facts
        verdicts = ", ".join(f"{name} {verdict}" for name, verdict in facts["engines"].items())
        restores = f" (restores #{release.restores})" if release.restores else ""
        title = f"{release.model}  {release.format}  #{release.number}{restores}"
        console.print(title, style="bold", soft_wrap=True)
        click.echo(f"  revision {release.revision[:12]}, published {release.time}")
        click.echo(f"  {facts['bits']:.2f} bits, KL {facts['kl']:.4f}, {verdicts}")
        click.echo(f"  recipe: {recipe}")
        for layout, url in release.checkpoints.items():
            click.echo(f"  {layout}: {url if stored else 'its files are gone or damaged'}")
        if output:
            state = "is in step" if output["in_step"] else "is NOT in step"
            click.echo(f"  output: {output['url']} {state}. {output['problem'] or ''}".rstrip())


def _print_watched(store: Store, model: str | None, as_json: bool) -> None:
    from quant_pipeline.hub.fetch import model_name
    from quant_pipeline.watch.readiness import missing_here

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
    survey = load_survey(store)
    troubles = trouble_in(survey, watchlist)
    named = {trouble.model for trouble in troubles if trouble.kind == "skipped"}
    for name, problem in survey.problems().items():
        if name not in named:  # Only a pattern matches it, so it has no line of its own.
            click.echo(f"Skipped {name}: {problem}", err=True)
    for trouble in troubles:
        label = "Skipped" if trouble.kind == "skipped" else "Held back:"
        click.echo(f"{label} {trouble}", err=True)
