"""Turn a request into a quantization spec, given the model's shapes and the engines' contracts."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checkpoint.encoded import (
    prequantized_groups,
    prequantized_method,
)
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.checkpoint.names import experts_name, routed_beside
from quant_pipeline.checkpoint.source_files import refuse_unmerged_adapter
from quant_pipeline.engines.advice import Conflict, advised
from quant_pipeline.engines.contract import PLAIN_FP8, scheme_in
from quant_pipeline.engines.doubts import stray_tensors
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.engines.kernels import slow_kernels
from quant_pipeline.engines.serving import (
    served_layouts,
    wider_candidate,
)
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS, MXFP4A16, SOURCE
from quant_pipeline.formats.scheme import INT4_AWQ, Scheme
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.models.inventory import Inventory, take_inventory
from quant_pipeline.models.mtp import mtp_path
from quant_pipeline.models.reconcile import reconcile_source
from quant_pipeline.models.skeleton import build_skeleton
from quant_pipeline.planning import refusals
from quant_pipeline.planning.assignment import assign, linears_named
from quant_pipeline.planning.bits import refuse_budget_out_of_range
from quant_pipeline.planning.declared import bytes_saved
from quant_pipeline.planning.dimensions import describe_layers, measure, unreachable_weights
from quant_pipeline.planning.exclusions import (
    UNCALLED,
    excluded_layers,
    must_skip_any,
    with_their_groups,
)
from quant_pipeline.planning.mixes import mix_of
from quant_pipeline.planning.mtp import assign_mtp, without_misfits
from quant_pipeline.planning.patterns import Named
from quant_pipeline.planning.released import (
    BESIDE_STACKED_EXPERTS,
    ONLY_IN_MXFP4,
    exact_formats,
    source_int4_group,
    source_schemes,
    stacked_experts,
    warn_of_dequantized,
    with_released,
)
from quant_pipeline.planning.shapes import int4_group, misfits
from quant_pipeline.schema import rules
from quant_pipeline.schema.deployment import Deployment
from quant_pipeline.schema.facts import RecipeFacts
from quant_pipeline.schema.findings import Finding, Outcome
from quant_pipeline.schema.request import BUDGETS, Request
from quant_pipeline.schema.spec import QuantSpec


@dataclass(frozen=True)
class Selection:
    spec: QuantSpec
    # The layout that each engine will read.
    layouts: dict[str, str]
    # For each linear layer that is not in the spec: the reason why it stays unquantized.
    unquantized: dict[str, str]
    warnings: list[Finding]
    # For each linear layer that stays as a pre-quantized source holds it: why it is left alone.
    released: dict[str, str]


def make_spec(request: Request, config_folder: Path) -> QuantSpec:
    return select(request, read_config(config_folder), take_inventory(config_folder)).spec


def assess(request: Request, config_folder: Path) -> Outcome:
    """Return the spec, and the facts about the model that the forecast and the estimates need."""
    skeleton = build_skeleton(config_folder)
    skeleton.tie_weights()
    inventory = take_inventory(config_folder, skeleton)
    config = read_config(config_folder)
    refuse_unmerged_adapter(inventory.unloaded)
    disagreements = reconcile_source(config_folder, skeleton)
    selection = select(request, config, inventory)
    facts: RecipeFacts = {
        "recipe": selection.spec.as_json(),
        "layouts": selection.layouts,
        "layers": describe_layers(
            inventory, selection.spec, selection.unquantized, selection.released
        ),
        "dimensions": asdict(measure(skeleton, inventory, selection.spec)),
    }
    if inventory.unloaded:
        facts["unloaded"] = value_digest(inventory.unloaded)
        facts["strays"] = stray_tensors(config, inventory.unloaded)[:1]
    findings = disagreements + selection.warnings + unreachable_weights(skeleton, inventory)
    findings += [
        rules.LAYERS_QUANTIZED.info(role, f"It stays unquantized, as {UNCALLED}.")
        for role in sorted({inventory.linears[name].role for name in inventory.uncalled})
    ]
    findings += [rules.LAYERS_QUANTIZED.warning("--like", note, "") for note in request.like_notes]
    if method := prequantized_method(config_folder):
        facts["released_as"] = method
        facts["released_savings"] = bytes_saved(config_folder, inventory)
        if not request.dequantize:
            findings += warn_of_dequantized(method, config, inventory, selection.spec)
    if request.engine_reason:
        message = f"No engine was named, so the checkpoint is for {request.engine[0]}."
        fix = "Name others with --engine."
        findings.append(
            rules.ENGINE_FORMAT.finding(
                "info", "--engine", f"{message} {request.engine_reason}", fix
            )
        )
    if request.calibration_reason:
        fix = "Data like your own traffic is better. Name it with --calibration."
        findings.append(rules.ENOUGH_TOKENS.info("--calibration", request.calibration_reason, fix))
    return Outcome(facts, {"request_is_feasible": findings})


def obstacle(request: Request, config: Config, inventory: Inventory) -> str | None:
    """Return why `select` would refuse the request, or None. This skips its search for advice."""
    try:
        _select(
            request, config, inventory, _names_in(inventory), source_schemes(config, inventory), {}
        )
    except Refusal as refusal:
        return refusal.cause
    return None


def select(
    request: Request, config: Config, inventory: Inventory, servers: Mapping[str, str] | None = None
) -> Selection:
    """Decide which linear layers to quantize and how, or refuse the request.

    `servers` maps each engine that the load test would start on this machine to its GPU.
    """
    servers, schemes = servers or {}, source_schemes(config, inventory)
    first_experts = {
        name: linear for name, linear in inventory.linears.items() if not linear.expert
    }
    whole, sample = (
        partial(
            _select,
            config=config,
            inventory=scope,
            named=_names_in(scope),
            schemes=schemes,
            servers=servers,
        )
        for scope in (inventory, replace(inventory, linears=first_experts))
    )

    def attempt(candidate: Request) -> Selection:
        # The search for advice tries hundreds of requests. Most can be refused more cheaply on an
        # inventory with one expert per layer.
        if candidate is not request and len(first_experts) < len(inventory.linears):
            # A budget in bits would have another range there, so a limit on KL stands in for it.
            budget = dict.fromkeys(BUDGETS) | {"max_kl": 1 if candidate.has_budget else None}
            sample(candidate.model_copy(update=budget))
        return whole(candidate)

    refusals.refuse_uneven_ranks(request, config, inventory, attempt)
    return advised(request, attempt, servers.values())


def _names_in(inventory: Inventory) -> Named:
    return cache(partial(linears_named, inventory))


def _select(
    request: Request,
    config: Config,
    inventory: Inventory,
    named: Named,
    schemes: Mapping[str, Scheme],
    servers: Mapping[str, str],
    layout: str | None = None,
) -> Selection:
    """`schemes` are a pre-quantized source's. `layout` is that of all engines, if it is known."""
    linears, assignment = list(inventory.linears.values()), assign(request, named, inventory)
    plan = dict.fromkeys(inventory.linears, request.format)
    plan |= {name: pin.format for name, pin in assignment.pins.items()}
    unquantized = {
        name: f"--layer {assignment.pins[name]}" for name in plan if plan[name] == SOURCE
    }
    unquantized |= dict.fromkeys(inventory.uncalled, UNCALLED)
    unquantized = with_their_groups(
        unquantized | excluded_layers(request, config, linears, plan, layout), linears
    )
    source_group = source_int4_group(schemes)
    exact = exact_formats(request, schemes, inventory, source_group)
    stacked = stacked_experts(request, config, plan | dict.fromkeys(unquantized, SOURCE), exact)
    if stacked:
        plan |= stacked
        others = (name for name in plan if name not in stacked)
        unquantized = {name: unquantized.get(name, BESIDE_STACKED_EXPERTS) for name in others}
    requested = [linear for linear in linears if linear.name not in unquantized]
    grouped = [linear for linear in requested if FORMATS[plan[linear.name]].weights == INT4_AWQ]
    source_groups = prequantized_groups(config)
    exclusions = partial(excluded_layers, request, config, layout=layout)
    mtp = assign_mtp(request, config, inventory, named, exclusions)
    spec = QuantSpec(
        format=request.format,
        method=request.method,
        linears=tuple(linear.name for linear in requested),
        int4_group=int4_group(request, grouped, source_groups) if grouped else source_group,
        rotate=request.rotate,
        kv_cache=request.kv_cache is not None,
        pinned={
            linear.name: plan[linear.name] for linear in requested if linear.name in assignment.pins
        }
        | stacked,
        head=assignment.head,
        fold=request.fold,
        mtp={mtp_path(linear.name): format for linear, format in mtp.formats.items()},
    )

    refusals.refuse_unloadable(request, config, inventory, [] if stacked else requested)
    layouts = served_layouts(request, mix_of(spec, linears), config, servers)
    unfit = with_their_groups(misfits(spec, requested, layouts, config, Deployment()), requested)
    unquantized |= unfit
    chosen = [linear for linear in requested if linear.name not in unfit]
    if not requested and all(linear.kept or plan[linear.name] == SOURCE for linear in linears):
        unused = "".join(
            f" {warning.subject}: {warning.message}" for warning in assignment.warnings
        )
        raise Refusal(
            f"--layer leaves none of the decoder's layers to quantize.{unused}",
            f"Give some a format, as with a last --layer mlp={request.format}.",
        )
    if not chosen:
        reasons = "; ".join(list(dict.fromkeys(unquantized.values()))[:3])
        raise Conflict(f"No layer is left to quantize: {reasons}.", "")
    pinned = {name: format for name, format in spec.pinned.items() if name not in unfit}
    spec = replace(spec, linears=tuple(linear.name for linear in chosen), pinned=pinned)
    spec, unfit_in_mtp = without_misfits(spec, [*mtp.formats], layouts, config, request.deployment)
    if any(map(routed_beside, unfit)) or any(map(experts_name, unfit)) or unfit_in_mtp:
        layouts = served_layouts(request, mix_of(spec, linears), config, servers)
    asked, released = spec.formats, dict.fromkeys(stacked.keys() & exact.keys(), ONLY_IN_MXFP4)
    if spec.int4_group != source_group:
        exact = exact_formats(request, schemes, inventory, spec.int4_group)
    if exact and not stacked:
        spec = with_released(request, config, inventory, spec, exact, layout)
        released = {name: unquantized.pop(name) for name in spec.pinned if name in unquantized}
        chosen = [linear for linear in linears if linear.name not in unquantized]
        unfit = {name: reason for name, reason in unfit.items() if name in unquantized}
        layouts = served_layouts(request, mix_of(spec, linears), config, servers)
    if not layout and {*layouts.values()} == {PLAIN_FP8}:
        # Engines take more layers quantized in this layout, and may need them so.
        return _select(request, config, inventory, named, schemes, servers, PLAIN_FP8)
    if request.has_budget:
        if any(parse_engine(e).contract.fuses_shared_experts(config) for e in request.engine):
            spec = _with_tied_experts(spec)
        if not spec.searched:
            raise Conflict("--layer pins every layer, so a budget has nothing to decide.", "")
        mix = mix_of(spec, linears)
        wider = wider_candidate(request.engine, request.format, mix, config, request.gpu)
        if wider != SOURCE and must_skip_any(request, config, wider, spec, inventory):
            wider = SOURCE
        spec = replace(spec, wider=wider)
        if wider != SOURCE:
            layouts = served_layouts(request, mix.widened(FORMATS[wider]), config, servers)

    refusals.refuse_split_blocks(request, spec, chosen, layouts, config)
    refusals.refuse_misfit_head(spec, inventory.head, layouts, config, request.tp)
    refusals.refuse_impossible_rotation(request, chosen)
    refusals.refuse_unquantized_experts(request, spec, linears, unquantized)
    if request.bits is not None:
        refuse_budget_out_of_range(inventory, spec, request.bits)
    if request.active_bits is not None:
        refuse_budget_out_of_range(inventory, spec, request.active_bits, active=True)
    spec = replace(spec, data_free=not _needs_data(spec, layouts.values()))
    warnings = assignment.warnings + mtp.warnings
    warnings += _warnings(request, asked, layouts, unfit | unfit_in_mtp)
    return Selection(spec, layouts, unquantized, warnings, released)


def _with_tied_experts(spec: QuantSpec) -> QuantSpec:
    """Have the search move a layer's shared and routed experts together, or else leave both."""
    layers = {name: routed_beside(name) or experts_name(name) for name in spec.linears}
    fixed = {layers[name] for name in spec.pinned} - {None}
    pinned = {name: format for name, format in spec.plan().items() if layers[name] in fixed}
    return replace(spec, pinned={**spec.pinned, **pinned}, ties_experts=True)


def _needs_data(spec: QuantSpec, layouts: Collection[str]) -> bool:
    """Return whether calibration data is needed: for fitting, a search, folds or static scales."""
    formats = [FORMATS[name] for name in spec.all_formats]
    stored = (scheme_in(layout, format) for layout in layouts for format in formats)
    return (
        spec.method != "rtn"
        or spec.wider is not None
        or spec.kv_cache
        or spec.fold
        or any(scheme.inputs and scheme.inputs.global_scale for scheme in stored)
    )


def _warnings(
    request: Request, formats: set[str], layouts: Mapping[str, str], unfit: dict[str, str]
) -> list[Finding]:
    rule, fix = rules.LAYERS_QUANTIZED, "Only fp8 and fp8_dynamic fit every width."
    warnings = rules.summarized(
        rule.warning(name, f"It stays unquantized, as {reason}.", fix)
        for name, reason in unfit.items()
    )
    names = sorted("mxfp4" if name == MXFP4A16.name else name for name in formats)
    if request.format not in names:
        message = "No layer is left in this format, but the result is published under its name."
        fix = f"Give --format one that it holds: {', '.join(names)}."
        warnings.append(rule.warning(f"--format {request.format}", message, fix))
    for name in sorted(formats) if request.gpu else ():
        warnings += slow_kernels(FORMATS[name], layouts, str(request.gpu))
    return warnings
