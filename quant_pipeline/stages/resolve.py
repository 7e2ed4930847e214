"""Resolve a model, a format and some options into the one request that a whole run follows."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quant_pipeline.checkpoint.config import has_experts
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.data.default import with_default_data
from quant_pipeline.devices.gpus import device_kind, refuse_unusable_gpus
from quant_pipeline.devices.memory import device_memory
from quant_pipeline.engines.engine import ignores_rotation
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.formats.pins import NONE
from quant_pipeline.hub.fetch import ModelRef, model_name
from quant_pipeline.hub.names import is_on_hub
from quant_pipeline.preflight.mistakes import (
    refuse_ineffective_options,
    refuse_mistaken_deployment,
    refuse_mistaken_patterns,
    refuse_speculation_without_mtp,
)
from quant_pipeline.schema.request import UNREAD, Options, Request, flag, parse_options
from quant_pipeline.stages.services import Services
from quant_pipeline.store.chain import Chain
from quant_pipeline.watch.entries import Entry
from quant_pipeline.watch.recipes import (
    engine_names,
    explicit_options,
    freeze_request,
    with_watched_options,
    with_watched_revision,
)

if TYPE_CHECKING:
    from quant_pipeline.planning.like import Likeness

COMMIT_OR_DIGEST = re.compile(r"[0-9a-f]{24,}")
# The default engine is the first of these that can serve the result. transformers needs no set-up,
# and vLLM has the fewest limits on what it serves.
PREFERRED_ENGINES = ("transformers", "vllm", "sglang", "trtllm")


def pin_model(services: Services, model: str, revision: str | None, format: str) -> ModelRef:
    """Resolve a model's name and revision, without asking the hub if the launcher already has."""
    if revision and COMMIT_OR_DIGEST.fullmatch(revision):
        return ModelRef(model_name(model), revision)
    if revision and not is_on_hub(model_name(model)):
        raise Refusal(
            f"`revision` is {revision!r}, but only a model on the hub has branches and tags.",
            "Leave it out, to use the folder's files as they are now.",
        )
    if revision:
        return services.hub.resolve(f"{model}@{revision}")
    return services.hub.resolve(with_watched_revision(model, format, services.watchlist))


def start_chain(
    services: Services,
    model: ModelRef,
    format: str,
    given: Mapping[str, Any],
    recorded: Collection[str] = (),
) -> Chain:
    """Resolve the request, and return a chain that has no artifacts yet."""
    entry = services.watchlist.entry_for(model.name, format)
    request = resolve_request(model, format, given, entry, services.hub.fetch_config, recorded)
    return Chain(request, services.hub.content_digest(model))


def resolve_request(
    model: ModelRef,
    format: str,
    given: Mapping[str, Any],
    entry: Entry | None,
    fetch_config: Callable[[ModelRef], Path],
    recorded: Collection[str] = (),
) -> Request:
    """Freeze and validate the request, and choose its engine and data if none were named.

    `entry` is the model's watch-list entry. `recorded` names the options in `given` that come from
    a `recipe.yaml`.
    """
    request = freeze_request(model, format, given, entry)
    explicit = explicit_options(given, entry) - {*recorded}
    refuse_unusable_gpus(request.device)
    refuse_ineffective_options(request, explicit)
    if request.like or request.kv_cache == NONE:
        request = _filled_in(request, fetch_config(model))
    if "engine" not in with_watched_options(format, given, entry):
        request = _with_default_engine(request, fetch_config(model))
    if "calibration" not in with_watched_options(format, given, entry):
        kind, memory = device_kind(request.device), device_memory(request.device).total
        request = with_default_data(request, fetch_config(model), kind, memory)
    if request.ep or request.context or request.engine_arg:
        refuse_mistaken_deployment(request, explicit, read_config(fetch_config(model)))
    if request.engine_arg:
        refuse_speculation_without_mtp(request, fetch_config(model))
    if any(getattr(request.as_given, option) for option in explicit & {"exclude", "layer"}):
        refuse_mistaken_patterns(request, explicit, fetch_config(model))
    return request


def continue_request(request: Request, given: Mapping[str, Any], revision: str | None) -> Request:
    """Return the frozen request that a partial run continues, and refuse options that differ.

    Only the options that no stage reads may change, such as whether the result is a trial.
    """
    options = parse_options(given)
    requested = {name: getattr(options, name) for name in given if name not in UNREAD}
    changed = {name: getattr(options, name) for name in UNREAD.intersection(given)}
    if options.trial or options.promote:  # Either one replaces the other.
        changed |= {"trial": options.trial, "promote": options.promote}
    if options.output:  # Making one repository public says nothing about another.
        changed["public"] = options.public
    if "engine" in requested:
        requested["engine"] = engine_names(options.engine)
    if revision is not None:
        requested["revision"] = revision
    for name, value in requested.items():
        if value != getattr(request.as_given, name):
            raise Refusal(
                f"This run sets {flag(name)} to {value!r}, but the assets upstream were made "
                f"with {getattr(request.as_given, name)!r}.",
                "Select all five assets; work that the change doesn't affect is reused.",
            )
    return request.model_copy(update=changed)


def read_like(options: Options, config_folder: Path) -> "Likeness":
    """Return the options that --like stands for on the model in `config_folder`."""
    from quant_pipeline.inspector.locate import open_configs
    from quant_pipeline.models.inventory import take_inventory
    from quant_pipeline.models.skeleton import trusting_remote_code
    from quant_pipeline.planning.like import read_likeness

    with open_configs(str(options.like)) as published:
        with trusting_remote_code(options.trust_remote_code):
            inventory = take_inventory(config_folder)
        try:
            return read_likeness(published, read_config(config_folder), inventory)
        except Unavailable:
            raise
        except Refusal as refusal:
            raise Refusal(f"--like {options.like}: {refusal.cause}", refusal.fix) from None


def _filled_in(request: Request, config_folder: Path) -> Request:
    """Spell out --like and `--kv-cache none`, so that no later step needs to know of them."""
    layer, kv_cache, notes = request.layer, request.kv_cache, []
    if request.like:
        likeness = read_like(request, config_folder)
        # The last pin that matches a layer wins, so those that were given come last.
        layer, notes = [*map(str, likeness.pins), *layer], likeness.notes
        kv_cache = kv_cache or ("fp8" if likeness.kv_cache else None)
    changes = {
        "given": {"layer": request.layer, "kv_cache": request.kv_cache},
        "layer": layer,
        "kv_cache": None if kv_cache == NONE else kv_cache,
        "like_notes": notes,
    }
    return request.model_copy(update=changes)


def _with_default_engine(request: Request, config_folder: Path) -> Request:
    """Return the request with the first engine that can serve its result.

    If no engine can, the request gets the first candidate, and is later refused with advice.
    """
    engines = [engine for engine in PREFERRED_ENGINES if not ignores_rotation(engine, request)]
    reason = None
    if engines[0] != PREFERRED_ENGINES[0]:
        reason = f"{PREFERRED_ENGINES[0]} ignores a rotation when it loads a checkpoint."
    first = request.model_copy(update={"engine": engines[:1], "engine_reason": reason})
    config = read_config(config_folder)
    # transformers reads every format of a dense model that it knows, so torch needn't be imported.
    if not has_experts(config) and "auto_map" not in config:
        return first
    from quant_pipeline.models.inventory import take_inventory
    from quant_pipeline.models.skeleton import trusting_remote_code
    from quant_pipeline.planning.feasibility import obstacle

    with trusting_remote_code(request.trust_remote_code):
        inventory = take_inventory(config_folder)
        for engine in engines:
            attempt = request.model_copy(update={"engine": [engine], "engine_reason": reason})
            if (cause := obstacle(attempt, config, inventory)) is None:
                return attempt
            reason = reason or cause
    return first
