"""Find the linear layers that the user or an engine excludes from quantization."""

from collections.abc import Mapping
from functools import cache

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checkpoint.names import in_first_expert
from quant_pipeline.engines.contract import BUILT_UNQUANTIZED
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.engines.serving import (
    required_exclusions,
)
from quant_pipeline.formats import SOURCE
from quant_pipeline.models.inventory import Inventory, Linear
from quant_pipeline.planning.assignment import matching
from quant_pipeline.schema.request import Request
from quant_pipeline.schema.spec import QuantSpec

UNCALLED = "the model never calls it as a linear layer, so it can't be calibrated"


def excluded_layers(
    request: Request,
    config: Config,
    linears: list[Linear],
    plan: Mapping[str, str],
    layout: str | None,
) -> dict[str, str]:
    """Return why each excluded linear layer is excluded.

    If several reasons apply, the one that the user can do least about is given.
    """
    unquantized: dict[str, str] = {}
    for glob in reversed(request.exclude):
        unquantized |= {linear.name: f"--exclude {glob}" for linear in matching(glob, linears)}
    for engine in reversed(request.engine):
        for format in {*plan.values()} - {SOURCE}:
            required = required_exclusions(engine, format, config, request.tp, layout)
            for glob, reason in required.items():
                in_format = (linear for linear in linears if plan[linear.name] == format)
                unquantized = {
                    linear.name: reason for linear in matching(glob, in_format)
                } | unquantized
        is_plain = cache(parse_engine(engine).contract.model_class(config).leaves_unquantized)
        plain = (linear.name for linear in linears if is_plain(in_first_expert(linear.name)))
        unquantized |= dict.fromkeys(plain, f"{engine} {BUILT_UNQUANTIZED}")
    return unquantized | {linear.name: linear.kept for linear in linears if linear.kept}


def must_skip_any(
    request: Request, config: Config, format: str, spec: QuantSpec, inventory: Inventory
) -> bool:
    """Return whether an engine can't load one of the searched linear layers in `format`."""
    searched = [inventory.linears[name] for name in spec.searched]
    return any(
        matching(glob, searched)
        for engine in request.engine
        for glob in required_exclusions(engine, format, config, request.tp)
    )


def with_their_groups(unquantized: dict[str, str], linears: list[Linear]) -> dict[str, str]:
    """Extend exclusions to whole fused groups, because engines load a group as one matrix."""
    reasons = {
        linear.group: unquantized[linear.name] for linear in linears if linear.name in unquantized
    }
    return {
        linear.name: unquantized.get(linear.name) or f"fused with an unquantized layer: {reason}"
        for linear in linears
        if (reason := reasons.get(linear.group))
    }
