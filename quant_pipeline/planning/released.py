"""Keep the layers that a recipe leaves alone as a pre-quantized source holds them.

Such a layer is planned in a format that represents its values exactly, so calibration reuses the
source's codes, and every later stage treats it as any other pinned layer.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import combinations

import torch

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checkpoint.encoded import encoded_names, prequantized_method
from quant_pipeline.checkpoint.names import routed_beside
from quant_pipeline.engines.advice import Conflict
from quant_pipeline.engines.contract import COMPRESSED_TENSORS, PLAIN_FP8
from quant_pipeline.engines.layouts import stacks_experts
from quant_pipeline.engines.serving import served_layouts
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS, MXFP4A16, SOURCE
from quant_pipeline.formats.scheme import E2M1, FP8, FP8_INV, INT4_AWQ, MXFP4, Scheme
from quant_pipeline.models.inventory import Inventory, Linear
from quant_pipeline.models.mtp import find_mtp, mtp_path
from quant_pipeline.planning import refusals
from quant_pipeline.planning.assignment import is_routed
from quant_pipeline.planning.declared import declared_schemes
from quant_pipeline.planning.exclusions import excluded_layers, with_their_groups
from quant_pipeline.planning.mixes import mix_of
from quant_pipeline.planning.mtp import mtp_linears, without_misfits
from quant_pipeline.planning.shapes import INT4_GROUPS, misfits
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding
from quant_pipeline.schema.request import Request
from quant_pipeline.schema.spec import QuantSpec

BESIDE_STACKED_EXPERTS = "engines build it unquantized beside this model's 4-bit experts"
ONLY_IN_MXFP4 = "engines load these experts quantized in no other format"


def source_schemes(config: Config, inventory: Inventory) -> dict[str, Scheme]:
    """Return the scheme of each quantized linear layer of the source's decoder and MTP layer."""
    try:
        schemes = declared_schemes(inventory.folder, inventory)
    except Refusal:  # Weights are dequantized by their names and shapes, whatever the config says.
        return {}
    schemes.pop(inventory.head.name, None)
    if not schemes or not (block := mtp_linears(config, inventory)):
        return schemes
    # The block is stored like its template or not quantized. Without files to tell which, assume
    # what publishers do: they quantize it only in the fp8 layout.
    if layout := find_mtp(inventory):
        encoded = encoded_names(inventory.folder) or set()
        block = [linear for linear in block if layout.in_block(linear.source) in encoded]
    elif prequantized_method(inventory.folder) != PLAIN_FP8:
        return schemes
    depth = f".{inventory.layer_count}."
    templates = {x.name: x.name.replace(depth, f".{x.layer}.", 1) for x in block}
    return schemes | {name: schemes[like] for name, like in templates.items() if like in schemes}


def warn_of_dequantized(
    method: str, config: Config, inventory: Inventory, spec: QuantSpec
) -> list[Finding]:
    """Warn if layers that are quantized in the source will be written unquantized."""
    quantized = {*spec.linears}
    quantized |= {x.name for x in mtp_linears(config, inventory) if mtp_path(x.name) in spec.mtp}
    names = [name for name in source_schemes(config, inventory) if name not in quantized]
    # Tensors that no plan reaches, such as those of an MTP layer of another design.
    first_mtp = find_mtp(inventory)
    copied = (encoded_names(inventory.folder) or set()).intersection(inventory.unloaded)
    names += sorted(name for name in copied if not (first_mtp and first_mtp.is_in_block(name)))
    message = (
        f"The plan leaves {len(names):,} linear layers that the source holds in {method} "
        "unquantized, because they can't be served as released in this checkpoint. They are "
        "written dequantized, and so take more room than in the source."
    )
    fix = "`quant-pipeline plan` shows why each is skipped, and the size of the result."
    return [rules.LAYERS_QUANTIZED.warning(name, message, fix) for name in names[:1]]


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


def with_released(
    request: Request,
    config: Config,
    inventory: Inventory,
    spec: QuantSpec,
    exact: Mapping[str, str],
    layout: str | None,
) -> QuantSpec:
    """Add as many of the layers that the spec omits as the engines can serve as released."""
    linears, planned = list(inventory.linears.values()), {*spec.linears}
    block = mtp_linears(config, inventory)

    def layouts(candidate: QuantSpec) -> dict[str, str]:
        quantized = [inventory.linears[name] for name in candidate.linears]
        refusals.refuse_unloadable(request, config, inventory, quantized)
        plain = dict.fromkeys(inventory.linears.keys() - {*candidate.linears}, SOURCE)
        refusals.refuse_unquantized_experts(request, candidate, linears, plain)
        # This machine's GPU must not change the plan, so its servers are left out.
        return served_layouts(request, mix_of(candidate, linears), config, {})

    def in_decoder(added: list[Linear]) -> QuantSpec:
        pinned = {**spec.pinned, **{linear.name: exact[linear.name] for linear in added}}
        quantized = [x for x in linears if x.name in planned or x.name in pinned]
        candidate = replace(spec, linears=tuple(x.name for x in quantized), pinned=pinned)
        unfit = misfits(candidate, quantized, layouts(candidate), config, request.deployment)
        if not planned.isdisjoint(unfit):
            raise Conflict("The layers that were asked for don't fit.", "")
        unfit = with_their_groups(unfit, added)
        return in_decoder([x for x in added if x.name not in unfit]) if unfit else candidate

    def in_mtp(added: list[Linear]) -> QuantSpec:
        formats = {**spec.mtp, **{mtp_path(linear.name): exact[linear.name] for linear in added}}
        candidate = replace(spec, mtp=formats)
        candidate, _ = without_misfits(
            candidate, added, layouts(candidate), config, request.deployment
        )
        layouts(candidate)
        return candidate

    for add, left in (
        (in_decoder, [linear for linear in linears if linear.name not in planned]),
        (in_mtp, [linear for linear in block if mtp_path(linear.name) not in spec.mtp]),
    ):
        for added in _largest_first(
            _loadable(request, config, inventory, left, exact, layout), exact
        ):
            with suppress(Refusal):
                spec = add(added)
                break
    return spec


def _loadable(
    request: Request,
    config: Config,
    inventory: Inventory,
    left: list[Linear],
    exact: Mapping[str, str],
    layout: str | None,
) -> list[Linear]:
    """Select the fused groups that have one exact format, from which no engine excludes them."""
    formats = {linear.name: exact.get(linear.name, SOURCE) for linear in left}
    of_group = {linear.group: formats[linear.name] for linear in left}
    by_engines = excluded_layers(
        request.model_copy(update={"exclude": []}), config, left, formats, layout
    )
    excluded = {*by_engines, *inventory.uncalled, *(formats.keys() - exact.keys())}
    barred = {x.group for x in left if x.name in excluded or formats[x.name] != of_group[x.group]}
    return [linear for linear in left if linear.group not in barred]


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
