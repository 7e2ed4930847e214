"""Refuses options that can't mean what they say, and that a run would otherwise pass over.

Each function takes `own`, the names of the options that were chosen for this model. A watch list's
defaults serve models of many kinds, so they may not apply to some, and a `recipe.yaml` records
what such defaults gave.
"""

from collections.abc import Set
from functools import partial
from pathlib import Path

from quant_pipeline.data.sources import SELF
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import SOURCE
from quant_pipeline.schema.output_names import HUB
from quant_pipeline.schema.request import Request


def refuse_idle_options(request: Request, own: Set[str]) -> None:
    if "public" in own and request.public and not (request.output or "").startswith(HUB):
        raise Refusal(
            "--public makes a repository on the hub public, and this run releases to none.",
            "Add --output hf://org/name, or leave out --public.",
        )
    if "scorer" in own and request.scorer != "streamed" and not request.has_budget:
        raise Refusal(
            f"--scorer {request.scorer} is set, but without a budget there is no search to score.",
            "Add --bits or --max-kl, or leave out --scorer.",
        )
    sources = {*request.calibration, request.evaluation or SELF}
    if "column" in own and request.column and sources == {SELF}:
        raise Refusal(
            f"--column {request.column} is set, but no data set is: the model would be calibrated "
            "on text that it writes itself.",
            "Name the data with --calibration, or leave out --column.",
        )


def has_own_patterns(request: Request, own: Set[str]) -> bool:
    return any(getattr(request, option) for option in own & {"exclude", "layer"})


def refuse_mistaken_patterns(request: Request, own: Set[str], config_folder: Path) -> None:
    """Refuses a pattern that matches no layer, and pins that leave no layer in `--format`."""
    from quant_pipeline.models.inventory import take_inventory
    from quant_pipeline.models.skeleton import trusting_remote_code
    from quant_pipeline.planning.assignment import assign, linears_named
    from quant_pipeline.planning.patterns import advice_for, unmatched_patterns

    with trusting_remote_code(request.trust_remote_code):
        inventory = take_inventory(config_folder)
        named = partial(linears_named, inventory)
        for unmatched in unmatched_patterns(request, named, inventory):
            # One recipe suits every mixture of experts, whether or not some experts are shared.
            is_optional = unmatched.pattern == "shared_experts" and named("experts")
            if unmatched.option in own and not (is_optional and unmatched.option == "layer"):
                raise Refusal(
                    f"{unmatched.typed} matches no linear layer of this model.",
                    advice_for(unmatched, named, inventory),
                )
        pins = assign(request, named, inventory).pins
    linears = (name for name, linear in inventory.linears.items() if not linear.kept)
    formats = {pins[name].format if name in pins else request.format for name in linears} - {SOURCE}
    if "layer" in own and formats and request.format not in formats:
        raise Refusal(
            f"--layer leaves no layer in {request.format}, which the release would be named after.",
            f"Give --format one that it holds: {', '.join(sorted(formats))}.",
        )
