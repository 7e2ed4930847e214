"""Refuse quantization specs that the model's shapes or the engines cannot support."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.engines.advice import Conflict, works
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.engines.serving import (
    supports,
)
from quant_pipeline.engines.sharding import count_obstacles
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS
from quant_pipeline.formats.scheme import FP8, FP8_ROWS
from quant_pipeline.models.inventory import Inventory, Linear
from quant_pipeline.models.skeleton import borrowed_class
from quant_pipeline.planning.assignment import matching
from quant_pipeline.planning.shapes import misfit, misfits, uneven
from quant_pipeline.schema.request import Request
from quant_pipeline.schema.spec import QuantSpec


def refuse_uneven_ranks(
    request: Request, config: Config, inventory: Inventory, attempt: Callable[[Request], object]
) -> None:
    """Refuse a `--tp` that does not divide the model, and list the sizes that do."""

    def obstacles(ranks: int) -> dict[str, str]:
        resized = replace(request.deployment, tp=ranks)
        return count_obstacles(config, resized) | uneven(inventory.linears.values(), None, resized)

    for subject, reason in obstacles(request.tp).items():
        even = [ranks for ranks in range(1, 17) if not obstacles(ranks)]
        # If no size works, another option is also at fault, and is refused once --tp is fixed.
        sizes = [ranks for ranks in even if works(request, attempt, {"tp": ranks})] or even
        fix = f"Give --tp a size that divides the model: {', '.join(map(str, sizes))}."
        raise Refusal(f"--tp {request.tp} does not suit {subject}: {reason}.", fix)


def refuse_split_blocks(
    request: Request,
    spec: QuantSpec,
    linears: list[Linear],
    layouts: Mapping[str, str],
    config: Config,
) -> None:
    """Refuse if tensor-parallel sharding would cut through a quantization block."""
    split = misfits(spec, linears, layouts, config, request.deployment) if request.tp > 1 else {}
    for name, reason in split.items():
        leaves = sorted({name.rpartition(".")[2] for name in split})
        is_all = all(linear.name.endswith(tuple(leaves)) for linear in linears)
        fewer = "" if is_all else f", or --exclude {' --exclude '.join(leaves)}"
        raise Conflict(
            f"With --tp {request.tp}, {spec.plan()[name]} does not fit {name}: {reason}.",
            f"The blocks may also fit with a smaller --tp{fewer}.",
        )


def refuse_misfit_head(
    spec: QuantSpec, head: Linear, layouts: Mapping[str, str], config: Config, tp: int
) -> None:
    if spec.head is None:
        return
    format = spec.scheme(spec.head)
    # Servers pad the vocabulary before sharding it, so a shard matters only to tiled kernels.
    kernels = supports(layouts, format)
    shard = replace(head, rows=head.rows // tp) if any(k.multiple > 1 for k in kernels) else head
    if reason := misfit(shard, format.weights, kernels, config, tp=1):
        raise Conflict(f"{format.name} does not fit {head.name}: {reason}.", "")


def refuse_impossible_rotation(request: Request, linears: list[Linear]) -> None:
    if request.rotate is None:
        return
    if any(linear.expert is not None for linear in linears):
        raise Conflict(
            "No engine rotates the inputs of routed experts: they would silently skip it.", ""
        )
    for engine in map(parse_engine, request.engine):
        for leaf in engine.contract.cannot_rotate:
            if matching(leaf, linears):
                raise Conflict(
                    f"{engine} fails to load a rotated {leaf}.", f"Or add --exclude {leaf}."
                )
    for name, reason in uneven(linears, request.rotate, request.deployment).items():
        size = request.rotate
        while size > 1 and uneven(linears, size, request.deployment):
            size //= 2
        raise Refusal(
            f"--rotate {request.rotate} does not fit {name}: {reason}.",
            f"The largest rotation that fits is --rotate {size}." if size > 1 else "Drop --rotate.",
        )


def refuse_unloadable(
    request: Request, config: Config, inventory: Inventory, quantized: list[Linear]
) -> None:
    """Refuse what an engine's loader cannot read in any quantized format."""
    experts = next((linear for linear in quantized if linear.expert is not None), None)
    skip_experts = (
        "Or quantize only the rest, with --layer experts=none, which writes the experts in 16 bits."
    )
    if experts and f"{inventory.views[experts.weight].parameter}_bias" in inventory.parameters:
        # vLLM 0.35.0's methods in compressed_tensors_moe/ and modelopt.py drop expert biases. The
        # exception is int4, but gpt_oss.py accepts its tensors only under vLLM's internal names.
        raise Conflict(
            "These experts have biases. Engines load such experts quantized only for gpt-oss, and "
            "only if all of them are in mxfp4.",
            skip_experts,
        )
    if all(parse_engine(engine).name != "transformers" for engine in request.engine):
        return
    if experts and not inventory.restacks_experts:
        raise Conflict(
            "transformers loads this model's experts only from one unquantized tensor a layer.", ""
        )
    if borrowed := borrowed_class(config):
        raise Conflict(
            f"transformers has no model type {config.get('model_type')!r}, and only servers open "
            f"it as {borrowed.__name__}.",
            "",
        )


def refuse_unquantized_experts(
    request: Request, spec: QuantSpec, linears: list[Linear], unquantized: dict[str, str]
) -> None:
    """Refuse unquantized experts beside packed ones, because transformers would unpack them all."""
    packed = sorted(name for name in spec.formats if FORMATS[name].weights not in (FP8, FP8_ROWS))
    if not packed or all(parse_engine(e).name != "transformers" for e in request.engine):
        return
    separate = [
        linear for linear in linears if linear.expert is not None and linear.source == linear.weight
    ]
    reason = next(
        (unquantized[linear.name] for linear in separate if linear.name in unquantized), None
    )
    if reason or (
        request.has_budget and any(linear.name not in spec.pinned for linear in separate)
    ):
        raise Conflict(
            f"transformers decodes the experts of every layer as {packed[0]}, and fails on "
            f"any that stay unquantized ({reason or 'a budget may leave some so'}).",
            "",
        )
