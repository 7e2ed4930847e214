"""Adapt the quantization spec and the request so that the twin takes the model's code paths."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from quant_pipeline.engines.engine import SERVERS, parse_engine
from quant_pipeline.engines.serving import supports
from quant_pipeline.formats import FORMATS, SOURCE
from quant_pipeline.formats.scheme import FP8_BLOCKS
from quant_pipeline.models.inventory import Inventory, Linear
from quant_pipeline.models.mtp import find_mtp, mtp_path
from quant_pipeline.models.twin_sizes import WIDTH
from quant_pipeline.planning.bits import bit_range
from quant_pipeline.planning.shapes import misfit
from quant_pipeline.schema.request import Request
from quant_pipeline.schema.spec import QuantSpec

LENGTH = 48  # Three sliding windows.
SEQUENCES = {"calibration": 8, "search": 2, "held_out": 8}


def twin_width(spec: QuantSpec) -> int:
    """Return the twin's hidden size. Tiled kernels need it doubled, as keys are half as wide."""
    weights = [FORMATS[name].weights for name in spec.all_formats]
    return WIDTH * (
        2 if any(quantizer is FP8_BLOCKS or quantizer.scales_in_fp8 for quantizer in weights) else 1
    )


def loader_ranks(request: Request) -> int:
    """Return the number of ranks that a loader probe divides the twin among.

    The twin has too few heads for more than two. The real export is loaded at the request's --tp.
    """
    has_probe = any(SERVERS[parse_engine(engine).name].loader for engine in request.engine)
    return min(request.tp, 2) if has_probe else 1


def twin_recipe(
    spec: QuantSpec, model: Inventory, twin: Inventory, layouts: Mapping[str, str] = {}
) -> QuantSpec:
    """Give each kind of linear layer in the twin the formats that this kind has in the model.

    If a kind has several formats, they are assigned in turn, from the twin's last layer backwards.
    """
    formats_by_role: dict[str, dict[str | None, None]] = defaultdict(dict)
    # None marks the layers whose format the search decides.
    pinned_formats = dict.fromkeys(spec.linears) | dict(spec.pinned)
    for linear in model.linears.values():
        formats_by_role[linear.role][pinned_formats.get(linear.name, SOURCE)] = None
    layers: dict[str, set[int]] = defaultdict(set)
    for linear in twin.linears.values():
        layers[linear.role].add(linear.layer)

    def format_for(linear: Linear) -> str | None:
        turns = sorted(
            formats_by_role[linear.role] or [None], key=lambda name: (name == SOURCE, name or "")
        )
        return turns[sum(layer > linear.layer for layer in layers[linear.role]) % len(turns)]

    def fits(linear: Linear, format: str) -> bool:
        if format == SOURCE:
            return False
        kernels = [
            replace(k, multiple=1, expert_multiple=1) for k in supports(layouts, FORMATS[format])
        ]
        return not misfit(linear, spec.scheme(format).weights, kernels, {}, 1)

    by_group = {linear.group: format_for(linear) for linear in twin.linears.values()}
    for linear in twin.linears.values():
        if linear.kept or not fits(linear, by_group[linear.group] or spec.format):
            by_group[linear.group] = SOURCE
    chosen = {name: by_group[linear.group] for name, linear in twin.linears.items()}
    in_mtp = ((linear, spec.mtp.get(mtp_path(linear.name))) for linear in twin.linears.values())
    unfit = {linear.group for linear, format in in_mtp if format and not fits(linear, format)}
    unfit = {mtp_path(linear.name) for linear in twin.linears.values() if linear.group in unfit}
    return replace(
        spec,
        mtp={path: spec.mtp[path] for path in spec.mtp if path not in unfit and find_mtp(twin)},
        linears=tuple(name for name in chosen if chosen[name] != SOURCE),
        pinned={name: format for name, format in chosen.items() if format and format != SOURCE},
        head=spec.head if spec.head and fits(twin.head, spec.head) else None,
        rotate=spec.rotate and min(spec.rotate, WIDTH),
    )


def twin_request(request: Request, spec: QuantSpec, twin: Inventory) -> Request:
    """Adapt the request to the twin. Budgets are replaced, as its size and quality differ."""
    bits = sum(bit_range(twin, spec)) / 2 if request.has_budget else None
    changes: dict[str, Any] = {
        "bits": bits,
        "active_bits": None,
        "max_kl": None,
        "tp": 1,
        "original_tp": None,
        "rotate": spec.rotate,
        "exclude": [],
        "layer": [],
    }
    size = {"samples": SEQUENCES["calibration"], "length": LENGTH}
    return request.model_copy(update=changes | size)
