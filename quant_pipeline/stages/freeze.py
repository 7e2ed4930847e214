"""Turns a partition and some options into the one request that a whole run follows."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from quant_pipeline.devices.gpus import device_kind, refuse_unusable_gpus
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.engines.gpus import parse_gpu
from quant_pipeline.errors import Refusal
from quant_pipeline.hub.fetch import ModelRef, model_name
from quant_pipeline.hub.names import parse_model
from quant_pipeline.planning.bits import refuse_impossible_budget
from quant_pipeline.schema.request import FOR_TASKS, Request, flag, parse_options
from quant_pipeline.stages.default_engine import with_default_engine
from quant_pipeline.stages.meaning import (
    has_own_patterns,
    refuse_idle_options,
    refuse_mistaken_patterns,
)
from quant_pipeline.stages.services import Hub
from quant_pipeline.store.chain import Chain
from quant_pipeline.watch.recipes import own_options, with_watched_options
from quant_pipeline.watch.watchlist import load_watchlist

# Samples and their length.
DEFAULT_SIZE = {"cuda": (256, 2048), "cpu": (16, 512)}
COMMIT_OR_DIGEST = re.compile(r"[0-9a-f]{24,}")


def start_chain(
    hub: Hub,
    model: str,
    revision: str | None,
    format: str,
    given: Mapping[str, Any],
    recorded: Collection[str] = (),
) -> Chain:
    ref = pin_model(hub, model, revision, format)
    request = settle_request(ref, format, given, hub.fetch_config, recorded)
    return Chain(request, hub.content_digest(ref))


def settle_request(
    model: ModelRef,
    format: str,
    given: Mapping[str, Any],
    config_of: Callable[[ModelRef], Path],
    recorded: Collection[str] = (),
) -> Request:
    """The frozen request, with an engine that suits the model if none was named.

    `recorded` names those of `given` that come from a `recipe.yaml`.
    """
    request = freeze_request(model, format, given)
    own = own_options(model.name, format, given) - {*recorded}
    refuse_unusable_gpus(request.device)
    refuse_idle_options(request, own)
    if "engine" not in with_watched_options(model.name, format, given):
        request = with_default_engine(request, config_of(model))
    if has_own_patterns(request, own):
        refuse_mistaken_patterns(request, own, config_of(model))
    return request


def pin_model(hub: Hub, model: str, revision: str | None, format: str) -> ModelRef:
    """Asks the hub nothing if whoever launched the run has pinned the revision."""
    if revision and COMMIT_OR_DIGEST.fullmatch(revision):
        return ModelRef(model_name(model), revision)
    return hub.resolve(f"{model}@{revision}" if revision else with_watched_revision(model, format))


def with_watched_revision(model: str, format: str) -> str:
    """Unless a revision was typed, a watched model follows the one in its entry."""
    name, typed = parse_model(model)
    entry = None if typed else load_watchlist().entry_for(name, format)
    return f"{name}@{entry.revision}" if entry and entry.revision else model


def freeze_request(model: ModelRef, format: str, given: Mapping[str, Any]) -> Request:
    """`given`, then the watch list, then the defaults. Refuses what is wrong for any model."""
    options = parse_options(with_watched_options(model.name, format, given))
    samples, length = DEFAULT_SIZE[device_kind(options.device)]
    settled = {
        "samples": options.samples or samples,
        "length": options.length or length,
        "engine": _engine_names(options.engine),
    }
    partition = {"model": model.name, "revision": model.revision, "format": format}
    request = Request.model_validate(options.model_dump() | settled | partition)
    if not request.layer:
        refuse_impossible_budget(format, request.bits)
    if not request.task:
        for name in FOR_TASKS:
            if getattr(request, name) is not None:
                raise Refusal(f"{flag(name)} is set, but no task is.", "Name one with --task.")
    if request.gpu:
        parse_gpu(request.gpu)
    return request


def refuse_conflicts(request: Request, given: Mapping[str, Any], revision: str | None) -> None:
    """A run that starts downstream continues a frozen request, and can't change it."""
    options = parse_options(given)
    wanted = {name: getattr(options, name) for name in given}
    if "engine" in wanted:
        wanted["engine"] = _engine_names(options.engine)
    if revision is not None:
        wanted["revision"] = revision
    for name, value in wanted.items():
        if value != getattr(request, name):
            raise Refusal(
                f"This run sets {flag(name)} to {value!r}, but the assets upstream were made "
                f"with {getattr(request, name)!r}.",
                "Select all five assets; work that the change doesn't affect is reused.",
            )


def _engine_names(engines: list[str]) -> list[str]:
    return list(dict.fromkeys(str(parse_engine(engine)) for engine in engines))
