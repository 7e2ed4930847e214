"""Refuse mistakes in a request before any slow work, including options that would do nothing.

`explicit` names the options that were chosen for this very model. Only those are refused for having
no effect: a watch list's defaults serve models of many kinds, and a `recipe.yaml` records what such
defaults gave.
"""

import re
from collections.abc import Set
from functools import partial
from pathlib import Path

from quant_pipeline.checkpoint.adapter import read_adapters
from quant_pipeline.checkpoint.config import Config, has_experts, longest_context
from quant_pipeline.checkpoint.files import read_config, tensor_names
from quant_pipeline.checkpoint.optional_parts import OptionalParts
from quant_pipeline.data.dataset import dataset_identity
from quant_pipeline.data.sources import SELF
from quant_pipeline.engines.engine import SERVERS, parse_engine
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import SOURCE
from quant_pipeline.preflight.servers import refuse_unservable_here
from quant_pipeline.schema.deployment import parse_engine_arg
from quant_pipeline.schema.output_names import HUB
from quant_pipeline.schema.request import Request
from quant_pipeline.serving.launcher import Launchers
from quant_pipeline.serving.selection import engine_identity

# The engines' flags that override a model's config, or name a file of options that could.
_MAY_EXTEND = re.compile(r"hf.overrides|model.override|rope|--config\b|llm.api.options")


def refuse_mistakes(request: Request, config: Path, launchers: Launchers) -> None:
    """Refuse an engine that can't serve the request here, missing data, or a wrong adapter."""
    refuse_unservable_here(request, config, launchers)
    # Computing these two parts of the cache keys validates the engines and the data sources.
    engine_identity(request, launchers)
    dataset_identity(request, config)
    if adapters := read_adapters(request.adapter):
        from quant_pipeline.models.adapters import adapted_linears
        from quant_pipeline.models.inventory import take_inventory
        from quant_pipeline.models.skeleton import trusting_remote_code

        with trusting_remote_code(request.trust_remote_code):
            for adapter in adapters:
                adapted_linears(adapter, take_inventory(config))


def refuse_ineffective_options(request: Request, explicit: Set[str]) -> None:
    """Refuse an option that has no effect without another, so that it isn't silently ignored."""
    if "public" in explicit and request.public and not (request.output or "").startswith(HUB):
        raise Refusal(
            "--public makes a repository on the hub public, but this run's output is not one.",
            "Add --output hf://org/name, or leave out --public.",
        )
    if "scorer" in explicit and request.scorer != "streamed" and not request.has_budget:
        raise Refusal(
            f"--scorer {request.scorer} is set, but without a budget there is no search to score.",
            "Add --bits or --max-kl, or leave out --scorer.",
        )
    sources = {*request.calibration, request.evaluation or SELF}
    if "column" in explicit and request.column and sources == {SELF}:
        raise Refusal(
            f"--column {request.column} is set, but no data set is: the model would be calibrated "
            "on data that it generates itself.",
            "Name the data with --calibration, or leave out --column.",
        )


def refuse_mistaken_deployment(request: Request, explicit: Set[str], config: Config) -> None:
    """Refuse an --ep, a --context or an --engine-arg that doesn't suit the model or the engines."""
    if "ep" in explicit and request.ep and not has_experts(config):
        raise Refusal("--ep is set, but this model has no routed experts.", "Leave out --ep.")
    if "ep" in explicit and request.ep and request.tp == 1:
        raise Refusal("--ep divides the experts among --tp ranks, and there is one.", "Add --tp.")
    longest = longest_context(config)
    # An engine's arguments may extend the context, and then the engine itself decides.
    may_extend = any(map(_MAY_EXTEND.search, request.engine_arg))
    if longest and (request.context or 0) > longest and not may_extend:
        raise Refusal(
            f"--context {request.context} is longer than this model's {longest:,} tokens.",
            "Give a shorter one, or have --engine-arg extend the model's positions.",
        )
    engines = [parse_engine(engine).name for engine in request.engine]
    servers = [name for name in engines if name != "transformers"]
    for text in request.engine_arg:
        named, _ = parse_engine_arg(text)
        if named and named not in engines:
            raise Refusal(
                f"--engine-arg {text!r} is for {named}, which --engine doesn't name.",
                f"Add it to --engine, or start the argument with {' or '.join(engines)}.",
            )
        if not named and len(servers) != 1:
            raise Refusal(
                f"It is not clear which engine --engine-arg {text!r} is for.",
                f"Start it with the engine's name, as in '{servers[0]}:{text}'."
                if servers
                else "Add --engine vllm, sglang or trtllm.",
            )
    for engine in engines:
        words = request.deployment.engine_words(engine)
        if words and not words[0].startswith("-"):
            raise Refusal(
                f"--engine-arg starts with {words[0]!r}, which is not a flag.",
                "Type the flag with its hyphens, as in '--reasoning-parser qwen3'.",
            )


def refuse_speculation_without_mtp(request: Request, config_folder: Path) -> None:
    """Refuse arguments that draft with an MTP layer which the source lacks."""
    from quant_pipeline.models.mtp import mtp_tensors

    config, names = read_config(config_folder), tensor_names(config_folder)
    if mtp_tensors(names, config) if names else OptionalParts(config).mtp_layers:
        return
    for engine in (parse_engine(engine).name for engine in request.engine):
        words = request.deployment.engine_words(engine)
        # Gemma 4's MTP layers are a model of their own, which the arguments then name.
        if SERVERS[engine].drafts_with_mtp(words) and "model" not in " ".join(words):
            raise Refusal(
                f"--engine-arg has {engine} draft with the MTP layer, but this model has none.",
                "Leave that argument out, or choose another speculative method.",
            )


def refuse_mistaken_patterns(request: Request, explicit: Set[str], config_folder: Path) -> None:
    """Refuse a pattern that matches no layer, and `--layer` pins that leave none in `--format`."""
    from quant_pipeline.models.inventory import take_inventory
    from quant_pipeline.models.skeleton import trusting_remote_code
    from quant_pipeline.planning.assignment import assign, linears_named
    from quant_pipeline.planning.mtp import unmatched_mtp_pins
    from quant_pipeline.planning.patterns import advice_for, unmatched_patterns

    with trusting_remote_code(request.trust_remote_code):
        inventory = take_inventory(config_folder)
        named = partial(linears_named, inventory)
        for unmatched in unmatched_patterns(request, named, inventory):
            # This lets one recipe suit mixtures of experts with and without shared experts.
            is_optional = unmatched.pattern == "shared_experts" and named("experts")
            if unmatched.option in explicit and not (is_optional and unmatched.option == "layer"):
                raise Refusal(
                    f"{unmatched.typed} matches no linear layer of this model.",
                    advice_for(unmatched, named, inventory),
                )
        for pin, cause, fix in unmatched_mtp_pins(
            request, read_config(config_folder), inventory, named
        ):
            if "layer" in explicit:
                raise Refusal(f"--layer {pin} matches nothing. {cause}", fix)
        pins = assign(request, named, inventory).pins
    linears = (name for name, linear in inventory.linears.items() if not linear.kept)
    formats = {pins[name].format if name in pins else request.format for name in linears} - {SOURCE}
    if "layer" in explicit and formats and request.format not in formats:
        raise Refusal(
            f"--layer leaves no layer in {request.format}, which the release would be named after.",
            f"Give --format one that it holds: {', '.join(sorted(formats))}.",
        )
