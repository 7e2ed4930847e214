"""The public Python API. Apart from this module, only `quant_pipeline.definitions` is public."""

import os
from collections.abc import Sequence
from typing import Any

from quant_pipeline.errors import Refusal
from quant_pipeline.formats import parse_format
from quant_pipeline.hub.fetch import fetch_config, resolve_model
from quant_pipeline.schema.findings import Finding, passed
from quant_pipeline.schema.request import Options
from quant_pipeline.schema.result import Result
from quant_pipeline.store.artifacts import Store
from quant_pipeline.watch.recipes import with_watched_revision
from quant_pipeline.watch.watchlist import load_watchlist

__all__ = ["Finding", "Options", "Refusal", "Result", "check", "compare", "passed", "quantize"]

Location = str | os.PathLike[str]


def quantize(
    model: Location,
    format: str | None = None,
    options: Options | None = None,
    *,
    store: Location | None = None,
    output: Location | None = None,
) -> Result:
    """Quantize a model, test the checkpoint and publish it, as `quant-pipeline run` does.

    `model` is a hub id[@revision], a folder or an s3:// URL. `output` is a folder, or an hf:// or
    s3:// URL. The result's status is "published" or "failed", and a request that can't work raises
    `Refusal`. The default format is that of `options.like`, or else nvfp4.
    """
    from quant_pipeline.launch import run_partition
    from quant_pipeline.stages.resolve import read_like

    options, watchlist = options or Options(), load_watchlist()
    chosen = parse_format("nvfp4" if format is None else format)
    source = resolve_model(with_watched_revision(os.fspath(model), chosen, watchlist))
    if options.like and format is None:
        chosen = read_like(options, fetch_config(source)).format
    result = run_partition(
        model=source,
        format=chosen,
        options=options,
        store=Store(os.fspath(store) if store else None),
        watchlist=watchlist,
        output=os.fspath(output) if output else None,
    )
    if result.status == "refused":
        reason = next(finding for finding in result.findings if finding.severity == "error")
        raise Refusal(reason.message, reason.fix)
    return result


def compare(
    model: Location,
    checkpoints: Sequence[Location] = (),
    options: Options | None = None,
    *,
    store: Location | None = None,
) -> list[dict[str, Any]]:
    """Score anyone's checkpoints and the model's releases, as `quant-pipeline compare --with` does.

    The result has that command's JSON object for each checkpoint, with the lowest KL first.
    """
    from quant_pipeline.comparison.compare import compare_checkpoints
    from quant_pipeline.resources.services import local_services

    listed = [checkpoints] if isinstance(checkpoints, str | os.PathLike) else checkpoints
    given = options.model_dump(exclude_unset=True, exclude_none=True) if options else {}
    services = local_services(os.fspath(store) if store else None)
    names = [os.fspath(name) for name in listed]
    return compare_checkpoints(services, os.fspath(model), names, given).as_json()


def check(
    checkpoint: Location,
    engines: Sequence[str] = (),
    *,
    source: Location | None = None,
    tp: int = 1,
    ep: bool = False,
    gpu: str | None = None,
    deep: bool = False,
) -> list[Finding]:
    """Find the faults in anyone's quantized checkpoint, as `quant-pipeline check` does.

    `source` adds comparisons with the original model, and `deep` computes logits from the files.
    With `deep`, each of `engines` that is configured to run without a GPU also loads or serves it.
    """
    from quant_pipeline.inspector.checkpoint import check_checkpoint

    if deep:
        from quant_pipeline.loadtest.inspection import serve_and_compare

    return check_checkpoint(
        os.fspath(checkpoint),
        engines=[engines] if isinstance(engines, str) else engines,
        source=os.fspath(source) if source else None,
        tp=tp,
        ep=ep,
        gpu=gpu,
        deep=deep,
        serve=serve_and_compare if deep else None,
    )
