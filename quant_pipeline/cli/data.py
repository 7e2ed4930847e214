"""`quant-pipeline data`: show the calibration data that a run would use."""

import sys
import tempfile
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import click

from quant_pipeline.cli.output import console, json_lines, print_findings
from quant_pipeline.schema.facts import DatasetFacts
from quant_pipeline.schema.findings import Outcome


@click.command("data")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--model", required=True, metavar="MODEL", help="The model whose tokenizer to use.")
@click.option("--column", metavar="NAME", help="The column that holds the text.")
@click.option(
    "--samples",
    metavar="N",
    help="The number of calibration sequences. The default is that of `run`.",
)
@click.option(
    "--length",
    metavar="N",
    help="The number of tokens in each sequence. The default is that of `run`.",
)
@click.option(
    "--evaluation",
    metavar="SOURCE",
    help="Evaluation data, used in place of held-out calibration data.",
)
@click.option(
    "--device", metavar="DEVICE", help="The device that generates `self` data: auto, cpu or cuda:N."
)
@click.option("--trust-remote-code", is_flag=True, help="Let the model's own code run.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(sources: tuple[str, ...], model: str, as_json: bool, **options: Any) -> None:
    """Show the calibration data that a run would use.

    SOURCE is a file, a folder, an s3:// URL, a hub data set as ORG/NAME[:CONFIG[:SPLIT]], or `self`
    for text that the model generates. Several sources are mixed in equal shares. Two runs that
    print the same digest use the same tokens.
    """
    given = {"calibration": list(sources)} | {name: v for name, v in options.items() if v}
    with json_lines() as emit:
        outcome = _build_dataset(model, given)
        if as_json:
            findings = [asdict(finding) for finding in outcome.findings]
            emit({"ok": outcome.passed, **outcome.facts, "findings": findings})
    if not as_json:
        _print_facts(cast(DatasetFacts, outcome.facts))
        print_findings(outcome.findings)
    sys.exit(0 if outcome.passed else 1)


def _build_dataset(model: str, options: dict[str, Any]) -> Outcome:
    from quant_pipeline.data import dataset
    from quant_pipeline.devices.current import make_current
    from quant_pipeline.devices.gpus import lease_devices
    from quant_pipeline.formats import FORMATS
    from quant_pipeline.hub.fetch import fetch_config, fetch_model, resolve_model
    from quant_pipeline.watch.recipes import freeze_request
    from quant_pipeline.watch.watchlist import load_watchlist

    reference = resolve_model(model)
    # The tokens are the same in every format.
    format = next(iter(FORMATS))
    entry = load_watchlist().entry_for(reference.name, format)
    request = freeze_request(reference, format, options, entry)
    config = fetch_config(reference)
    dataset.dataset_identity(request, config)  # Refuses a missing source before torch loads.
    with tempfile.TemporaryDirectory() as out:
        if not dataset.generates_own_data(request):
            return dataset.build_dataset(request, config, Path(out), "cpu", quote_data=True)
        from quant_pipeline.models.skeleton import trusting_remote_code

        with (
            trusting_remote_code(request.trust_remote_code),
            lease_devices(request.device) as devices,
        ):
            make_current(devices[0])
            dataset.refuse_oversized_generation(request, config, devices[0])
            weights = fetch_model(reference)
            return dataset.build_dataset(request, weights, Path(out), devices[0], quote_data=True)


def _print_facts(facts: DatasetFacts) -> None:
    for source in facts["sources"]:
        columns = f", text from {' + '.join(source['columns'])}" if source["columns"] else ""
        _print_line("source", f"{source['source']}{columns}")
        _print_line("", f"{source['rows_read']:,} rows read")
        for line in _describe_dropped_data(source):
            _print_line("", line)
    for part, count in facts["sequences"].items():
        line = f"{count:,} x {facts['length']:,} = {count * facts['length']:,} tokens"
        if "images" in facts:
            line += f", with {facts['images'][part]:,} images"
        if shared := facts.get("prefix_tokens", {}).get(part):
            line += f", of which {shared:,} are a shared prefix"
            line += "" if part == "calibration" else " and are not scored"
        _print_line(part.replace("_", "-"), line)
    _print_line("digest", facts["digest"])
    for number, example in enumerate(facts["examples"], 1):
        console.print(f"\nSample {number} begins:", style="bold")
        console.print(textwrap.indent(_printable(example.strip()), "  "), soft_wrap=True)


def _describe_dropped_data(source: dict[str, Any]) -> Iterator[str]:
    details = defaultdict(str, {key: f" ({text})" for key, text in source["details"].items()})
    for reason, count in source["skipped"].items():
        first = source["first_skipped"][reason]
        yield f"{count:,} skipped: {reason}; first at {first}{details[reason]}"
    for reason, count in source["images_left_out"].items():
        yield f"{count:,} gave only their text: {reason}{details[reason]}"
    if count := source["sharing_a_prefix"]:
        cut = source["prefix_tokens_cut"]
        yield f"{count:,} repeat an earlier row's prefix; {cut:,} of those tokens were cut"
    if count := source["truncated"]:
        yield f"{count:,} were cut at the end of a sequence"


def _print_line(label: str, text: str) -> None:
    console.print(f"{label:<13}{_printable(text)}", soft_wrap=True)


def _printable(text: str) -> str:
    """Escape control characters, so that a user's data can't send commands to the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
