"""Resolve `--layer mtp=FORMAT` and `--layer mtp.WHICH=FORMAT`.

The MTP layer's block has the linear layers of one of the decoder's layers, so it is planned on a
copy of that layer, numbered after the decoder's last.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checkpoint.optional_parts import OptionalParts
from quant_pipeline.engines.mix import Mix, unlike_experts
from quant_pipeline.formats import FORMATS, SOURCE
from quant_pipeline.formats.pins import ROLES, Pin
from quant_pipeline.models.inventory import Inventory, Linear
from quant_pipeline.models.mtp import NAMED, find_mtp, mtp_path, mtp_tensors
from quant_pipeline.planning.assignment import is_routed, matching
from quant_pipeline.planning.patterns import Named
from quant_pipeline.planning.shapes import misfits
from quant_pipeline.schema import rules
from quant_pipeline.schema.deployment import Deployment
from quant_pipeline.schema.findings import Finding
from quant_pipeline.schema.request import Request
from quant_pipeline.schema.spec import QuantSpec

# Returns why some of the linear layers must stay unquantized, given each one's format.
Exclusions = Callable[[list[Linear], Mapping[str, str]], dict[str, str]]


@dataclass(frozen=True)
class MtpAssignment:
    # The linear layers to quantize. The first routed expert stands for all of them.
    formats: dict[Linear, str]
    warnings: list[Finding]


def assign_mtp(
    request: Request, config: Config, inventory: Inventory, named: Named, exclusions: Exclusions
) -> MtpAssignment:
    pins = [pin for pin in request.pins if pin.within_mtp]
    if all(pin.format == SOURCE for pin in pins):
        return MtpAssignment({}, [])
    linears = mtp_linears(config, inventory)
    by_group = {x.group: pin.format for pin in pins for x in _selected(pin, linears, named)}
    plan = {linear.name: by_group.get(linear.group, SOURCE) for linear in linears}
    excluded = {*exclusions(linears, plan)}
    excluded |= {linear.name for glob in request.exclude for linear in _matching(glob, linears)}
    skipped = {x.group for x in linears if x.name in excluded or plan[x.name] == SOURCE}
    return MtpAssignment(
        {linear: plan[linear.name] for linear in linears if linear.group not in skipped},
        [
            rules.LAYERS_QUANTIZED.warning(f"--layer {pin}", f"It is unused. {cause}", fix)
            for pin, cause, fix in unmatched_mtp_pins(request, config, inventory, named)
        ],
    )


def unmatched_mtp_pins(
    request: Request, config: Config, inventory: Inventory, named: Named
) -> Iterator[tuple[Pin, str, str]]:
    """Yield each pin that would quantize nothing in the MTP layer, with the cause and the fix."""
    for pin in (pin for pin in request.pins if pin.within_mtp and pin.format != SOURCE):
        if _selected(pin, linears := mtp_linears(config, inventory), named):
            continue
        if linears:
            paths = ", ".join(dict.fromkeys(mtp_path(x.name) for x in linears if not x.kept))
            yield pin, "The MTP layer has no such linear layer.", f"It has {paths}."
        elif mtp_tensors(inventory.unloaded, config):
            cause = "Only MTP layers of Qwen's, DeepSeek's and GLM's design can be quantized."
            yield pin, cause, "Leave it out, and the layer is copied."
        else:
            yield pin, "This model's files hold no MTP layer.", "Leave it out."


def without_misfits(
    spec: QuantSpec,
    linears: list[Linear],
    layouts: Mapping[str, str],
    config: Config,
    deployment: Deployment,
) -> tuple[QuantSpec, dict[str, str]]:
    """Leave unquantized the MTP layer's groups whose shapes don't suit, and say why."""
    plan = {linear.name: spec.mtp[mtp_path(linear.name)] for linear in linears}
    own = replace(spec, linears=tuple(plan), pinned=plan)
    reasons = misfits(own, linears, layouts, config, deployment)
    groups = {linear.group: reasons[linear.name] for linear in linears if linear.name in reasons}
    unfit = {mtp_path(x.name): groups[x.group] for x in linears if x.group in groups}
    fitting = {path: format for path, format in spec.mtp.items() if path not in unfit}
    return replace(spec, mtp=fitting), {f"mtp.{path}": unfit[path] for path in unfit}


def mtp_mix(decoder: Mix, spec: QuantSpec, linears: list[Linear]) -> Mix:
    """Add the MTP layer's formats to a mix. `linears` are the decoder's."""
    if not spec.mtp:
        return decoder
    last = [x for x in linears if x.layer == linears[-1].layer and not x.expert]
    schemes = {x.name: FORMATS.get(spec.mtp.get(mtp_path(x.name), SOURCE)) for x in last}
    routed = {mtp_path(linear.name) for linear in last if is_routed(linear)}
    return replace(
        decoder,
        dense=decoder.dense | {FORMATS[spec.mtp[path]] for path in spec.mtp.keys() - routed},
        experts=decoder.experts | {FORMATS[spec.mtp[path]] for path in spec.mtp.keys() & routed},
        unlike_experts=decoder.unlike_experts | unlike_experts(schemes),
        quantizes_mtp=True,
    )


def mtp_linears(config: Config, inventory: Inventory) -> list[Linear]:
    """Return the block's linear layers. A config alone implies those of the last layer."""
    layout, depth = find_mtp(inventory), inventory.layer_count
    if not layout and (inventory.has_files or not OptionalParts(config).mtp_layers):
        return []
    index = layout.index if layout else depth - 1
    return [
        replace(linear, name=linear.name.replace(f".{index}.", f".{depth}.", 1))
        for linear in inventory.linears.values()
        if linear.layer == index and not linear.expert and linear.name not in inventory.uncalled
    ]


def _selected(pin: Pin, linears: list[Linear], named: Named) -> list[Linear]:
    which, linears = str(pin.within_mtp), [linear for linear in linears if not linear.kept]
    if which not in ROLES:
        return _matching(which, linears)
    modules = {linear.module for linear in named(which)}
    return [linear for linear in linears if linear.module in modules]


def _matching(glob: str, linears: list[Linear]) -> list[Linear]:
    """Match a glob against names such as `mtp.layers.0.mlp.experts`, whatever the files use."""
    named = {replace(x, name=f"{NAMED.block}.{mtp_path(x.name)}"): x for x in linears}
    return [named[linear] for linear in matching(glob, named)]
