"""`quant-pipeline run`, which runs the whole pipeline for each format in turn."""

import logging
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import click

from quant_pipeline.cli.options import DEFAULT_FORMAT, GroupedCommand, Invocation, run_options
from quant_pipeline.cli.output import json_lines
from quant_pipeline.cli.summary import print_summary
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import parse_format
from quant_pipeline.process.progress import show_progress
from quant_pipeline.schema import rules
from quant_pipeline.schema.output_names import refuse_shared_repository
from quant_pipeline.schema.request import parse_options
from quant_pipeline.schema.result import Result

logger = logging.getLogger(__name__)

EXAMPLES = """\
Examples:
  quant-pipeline run Qwen/Qwen3-8B --format fp8_dynamic --engine vllm
  quant-pipeline run Qwen/Qwen3-8B --bits 5.5 --calibration chats.jsonl
  quant-pipeline run Qwen/Qwen3-8B --layer attention=fp8 --trial
  quant-pipeline run Qwen/Qwen3-8B --like nvidia/Qwen3-8B-NVFP4
  quant-pipeline run Qwen/Qwen3-8B --task gsm8k --min-recovery 97%
  quant-pipeline run Qwen/Qwen3-8B --output 'hf://my-org/{model}-{format}'
  quant-pipeline run --recipe checkpoint/recipe.yaml
"""


@click.command("run", cls=GroupedCommand, epilog=EXAMPLES)
@run_options
def command(invocation: Invocation) -> None:
    """Quantize MODEL, test the checkpoint and publish it.

    MODEL is a hub id[@revision], a folder or an s3:// URL. Finished work is cached and reused.
    """
    results = []
    with json_lines() as emit, show_progress():
        for result in (
            _remake(invocation, invocation.recipe) if invocation.recipe else _run(invocation)
        ):
            results.append(result)
            if invocation.as_json:
                emit(asdict(result))
    print_summary(results, errors_only=invocation.as_json)
    statuses = {result.status for result in results}
    sys.exit(1 if "failed" in statuses else 2 if "refused" in statuses else 0)


def _run(invocation: Invocation) -> Iterator[Result]:
    """Yield a result for each format. A format that is refused or fails doesn't stop the rest."""
    from quant_pipeline.hub.fetch import fetch_config, resolve_model
    from quant_pipeline.stages.resolve import read_like
    from quant_pipeline.store.artifacts import Store
    from quant_pipeline.watch.recipes import with_watched_revision
    from quant_pipeline.watch.watchlist import load_watchlist

    formats = list(invocation.format) or [DEFAULT_FORMAT]
    try:
        formats = invocation.typed_formats or formats
        watchlist = load_watchlist()
        formats = invocation.typed_formats or invocation.default_formats(watchlist)
        options, store = parse_options(invocation.options), Store(invocation.store)
        refuse_shared_repository(options.output or "", formats)
        model = resolve_model(with_watched_revision(invocation.model, formats[0], watchlist))
        # This refuses a gated or unusable model before it is added to the UI's partitions.
        config = fetch_config(model)
        if options.like and not invocation.format:
            formats = [read_like(options, config).format]
    except Refusal as refusal:
        yield from (_refused(invocation.model, format, refusal) for format in formats)
        return

    from quant_pipeline.launch import run_partition

    logger.info("%s at %s", model.name, model.revision[:12])
    for format in formats:
        try:
            yield run_partition(model, format, options, store, watchlist)
        except Refusal as refusal:
            yield _refused(model.name, format, refusal)


def _remake(invocation: Invocation, path: Path) -> Iterator[Result]:
    from quant_pipeline.cli.remake import differences, recipe_request, refuse_other_recipe
    from quant_pipeline.launch import run_partition
    from quant_pipeline.release.recipe_file import read_recipe
    from quant_pipeline.store.artifacts import Store
    from quant_pipeline.watch.watchlist import load_watchlist

    recipe = read_recipe(path)
    try:
        refuse_other_recipe(recipe, invocation)
        watchlist = load_watchlist()
        model, options = recipe_request(
            recipe, path, invocation.model or None, invocation.options, watchlist
        )
        format, store = parse_format(recipe.format), Store(invocation.store)
        recorded = recipe.options.keys() - invocation.options.keys()
        result = run_partition(model, format, options, store, watchlist, recorded=recorded)
    except Refusal as refusal:
        yield _refused(recipe.model, recipe.format, refusal)
        return
    warnings = differences(recipe, model, next(iter(result.checkpoints.values()), None))
    yield replace(result, findings=[*result.findings, *warnings])


def _refused(model: str, format: str, refusal: Refusal) -> Result:
    reason = rules.REQUEST.error(model, refusal.cause, refusal.fix)
    return Result(model, format, "refused", findings=[reason])
