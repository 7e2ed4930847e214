"""Keep the layers that a recipe leaves alone as a pre-quantized source holds them.

Such a layer is planned in a format that represents its values exactly, so calibration reuses the
source's codes, and every later stage treats it as any other pinned layer.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import combinations

import torch

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checkpoint.encoded import prequantized_method
from quant_pipeline.checkpoint.names import routed_beside
from quant_pipeline.engines.advice import Conflict
from quant_pipeline.engines.contract import COMPRESSED_TENSORS
from quant_pipeline.engines.layouts import stacks_experts
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS, MXFP4A16, SOURCE
from quant_pipeline.formats.scheme import E2M1, FP8, FP8_INV, INT4_AWQ, MXFP4, Scheme
from quant_pipeline.models.inventory import Inventory, Linear
from quant_pipeline.planning.assignment import is_routed
from quant_pipeline.planning.declared import declared_schemes
from quant_pipeline.planning.shapes import INT4_GROUPS
from quant_pipeline.schema.request import Request
from quant_pipeline.schema.spec import QuantSpec

BESIDE_STACKED_EXPERTS = "engines build it unquantized beside this model's 4-bit experts"
ONLY_IN_MXFP4 = "engines load these experts quantized in no other format"
# Returns the layers of a spec whose shapes don't fit, or refuses a spec that can't be served.
Unfit = Callable[[QuantSpec], Mapping[str, str]]


def source_schemes(inventory: Inventory) -> dict[str, Scheme]:
    """Return the scheme of each linear layer that the source holds quantized."""
    try:
        return declared_schemes(inventory.folder, inventory)
    except Refusal:  # Weights are dequantized by their names and shapes, whatever the config says.
        return {}


def exact_formats(
    request: Request, schemes: Mapping[str, Scheme], inventory: Inventory, int4_group: int
) -> dict[str, str]:
    """Return the format that holds each of the source's quantized layers exactly, if one does."""
    # A rotation changes every quantized weight.
    if not schemes or request.dequantize or request.rotate:
        return {}
    # Our int4 scales are bfloat16. Other tools' are float16 or float32, but compressed-tensors'
    # have the model's dtype.
    is_bfloat16 = inventory.dtype == torch.bfloat16
    is_storable = is_bfloat16 and prequantized_method(inventory.folder) == COMPRESSED_TENSORS
    group = int4_group if is_storable else None
    formats = {scheme: _exact_format(scheme, group) for scheme in {*schemes.values()}}
    return {name: format for name, scheme in schemes.items() if (format := formats[scheme])}


def _exact_format(scheme: Scheme, int4_group: int | None) -> str | None:
    weights = scheme.weights
    if weights in (FP8, FP8_INV):
        # With a scale for each row, fused projections needn't share one.
        return "fp8_dynamic"
    if weights.kind is INT4_AWQ:
        is_plain = weights.symmetric and not weights.act_order
        divides = int4_group and (weights.block[1] or 1) % int4_group == 0
        return "int4_awq" if is_plain and divides else None
    alike = [format for format in FORMATS.values() if format.weights == weights]
    alike.sort(key=lambda format: (format.inputs is None) != (scheme.inputs is None))
    return alike[0].name if alike else None


def source_int4_group(schemes: Mapping[str, Scheme]) -> int:
    """Return the group size with which a source's int4 layers can stay as released."""
    groups = {s.weights.block[1] for s in {*schemes.values()} if s.weights.kind is INT4_AWQ}
    return min((size for size in INT4_GROUPS if size in groups), default=INT4_GROUPS[0])


def stacked_experts(
    request: Request, config: Config, plan: Mapping[str, str], exact: Mapping[str, str]
) -> dict[str, str]:
    """Return the formats of gpt-oss's experts, if the plan has them in 4 bits.

    Engines load its quantized experts only in weight-only MXFP4, and only if every layer's are.
    That stands in for any FP4 format if the source's experts are MXFP4, as the values are the same.
    """
    if not stacks_experts(config):
        return {}
    experts = {name: format for name, format in plan.items() if ".experts." in name}
    asked = {*experts.values()}
    if all(name in exact and FORMATS[exact[name]].weights is MXFP4 for name in experts):
        asked = {
            "mxfp4" if FORMATS[name].weights.element is E2M1 else name for name in asked - {SOURCE}
        }
    if asked != {"mxfp4"}:
        return {}
    if request.has_budget:
        raise Conflict("Engines load this model's 4-bit experts in no mix of formats.", "")
    return dict.fromkeys(experts, MXFP4A16.name)


def keep_released(
    spec: QuantSpec,
    left: list[Linear],
    exact: Mapping[str, str],
    inventory: Inventory,
    unfit: Unfit,
) -> QuantSpec:
    """Add as many of the `left` layers as the engines can serve in their `exact` formats."""
    for linears in _largest_first(left, exact):
        with suppress(Refusal):
            while linears:
                pinned = {**spec.pinned, **{linear.name: exact[linear.name] for linear in linears}}
                names = tuple(filter({*spec.linears, *pinned}.__contains__, inventory.linears))
                candidate = replace(spec, linears=names, pinned=pinned)
                if not (misfits := unfit(candidate)):
                    return candidate
                fitting = [linear for linear in linears if linear.name not in misfits]
                linears = fitting if len(fitting) < len(linears) else []
    return spec


def _largest_first(left: list[Linear], exact: Mapping[str, str]) -> Iterator[list[Linear]]:
    """Yield the subsets of `left` to try, by their number of weights.

    Engines load routed experts, shared experts and other layers with different code, so each of
    the three is in or out as a whole, for each format.
    """
    parts = defaultdict(list)
    for linear in left:
        parts[is_routed(linear), bool(routed_beside(linear.name)), exact[linear.name]].append(
            linear
        )
    sizes = {part: sum(x.rows * x.columns for x in linears) for part, linears in parts.items()}
    subsets = (subset for n in range(len(parts)) for subset in combinations(parts, n + 1))
    for subset in sorted(subsets, key=lambda subset: -sum(map(sizes.__getitem__, subset))):
        yield [linear for part in subset for linear in parts[part]]
