"""Turn a request into a recipe, by the model's real dimensions and the engines' contracts."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checkpoint.encoded import encoded_names, released_as, released_groups
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.checkpoint.source_files import refuse_unmerged_adapter
from quant_pipeline.engines.advice import Conflict, advised
from quant_pipeline.engines.contract import BUILT_UNQUANTIZED, scheme_in
from quant_pipeline.engines.doubts import stray_tensors
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.engines.kernels import slow_kernels
from quant_pipeline.engines.mix import Mix
from quant_pipeline.engines.serving import (
    required_exclusions,
    served_layouts,
    wider_candidate,
)
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS, SOURCE
from quant_pipeline.formats.scheme import INT4_AWQ
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.models.inventory import Inventory, Linear, take_inventory
from quant_pipeline.models.reconcile import reconcile_source
from quant_pipeline.models.skeleton import build_skeleton
from quant_pipeline.planning import refusals
from quant_pipeline.planning.assignment import assign, is_routed, linears_named, matching
from quant_pipeline.planning.bits import refuse_budget_out_of_range
from quant_pipeline.planning.dimensions import describe_layers, measure, unreachable_weights
from quant_pipeline.planning.patterns import Named
from quant_pipeline.planning.shapes import INT4_GROUPS, int4_group, misfits
from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import RecipeFacts
from quant_pipeline.schema.findings import Finding, Outcome
from quant_pipeline.schema.request import Request
from quant_pipeline.schema.spec import QuantSpec


@dataclass(frozen=True)
class Selection:
    spec: QuantSpec
    # By engine.
    layouts: dict[str, str]
    # Why each linear that is not in the recipe stays as it is.
    left: dict[str, str]
    warnings: list[Finding]


def make_spec(request: Request, config_folder: Path) -> QuantSpec:
    return select(request, read_config(config_folder), take_inventory(config_folder)).spec


def assess(request: Request, config_folder: Path) -> Outcome:
    """The recipe, with what `plan` and the estimates need to know of the model."""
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
        "layers": describe_layers(inventory, selection.spec, selection.left),
        "dimensions": asdict(measure(skeleton, inventory, selection.spec)),
    }
    if inventory.unloaded:
        facts["unloaded"] = value_digest(inventory.unloaded)
        facts["strays"] = stray_tensors(config, inventory.unloaded)[:1]
    findings = disagreements + selection.warnings + unreachable_weights(skeleton, inventory)
    if method := released_as(config_folder):
        facts["released_as"] = method
        findings += _left_decoded(method, encoded_names(config_folder), inventory, selection)
    if request.engine_reason:
        message = f"No engine was named, so the checkpoint is for {request.engine[0]}."
        fix = "Name others with --engine."
        findings.append(
            rules.ENGINE_FORMAT.finding(
                "info", "--engine", f"{message} {request.engine_reason}", fix
            )
        )
    return Outcome(facts, {"request_is_feasible": findings})


def _left_decoded(
    method: str, encoded: set[str] | None, inventory: Inventory, selection: Selection
) -> list[Finding]:
    linears = (inventory.linears[name] for name in selection.left)
    left = [x.name for x in linears if not x.kept and (encoded is None or x.source in encoded)]
    message = (
        f"The recipe leaves {len(left):,} linear layers that the source holds in {method}. They "
        "are written decoded, and so take more room than they do there."
    )
    fix = "`quant-pipeline plan` shows why each is left, and the size of the result."
    return [rules.LAYERS_QUANTIZED.warning(name, message, fix) for name in left[:1]]


def obstacle(request: Request, config: Config, inventory: Inventory) -> str | None:
    """Why `select` would refuse the request, without the search for advice."""
    try:
        _select(request, config, inventory, _names_in(inventory), {})
    except Refusal as refusal:
        return refusal.cause
    return None


def select(
    request: Request, config: Config, inventory: Inventory, servers: Mapping[str, str] | None = None
) -> Selection:
    """Decide which linears to quantize and how, or refuse the request.

    `servers` has the GPU of each engine that the load test would start here.
    """
    servers = servers or {}
    first_experts = {name: one for name, one in inventory.linears.items() if not one.expert}
    whole, sample = (
        partial(_select, config=config, inventory=one, named=_names_in(one), servers=servers)
        for one in (inventory, replace(inventory, linears=first_experts))
    )

    def attempt(one: Request) -> Selection:
        # Advice tries hundreds of requests, and one expert a layer is enough to refuse most.
        if one is not request and len(first_experts) < len(inventory.linears):
            sample(one.model_copy(update={"bits": None, "max_kl": one.bits or one.max_kl}))
        return whole(one)

    refusals.refuse_uneven_ranks(request, config, inventory, attempt)
    return advised(request, attempt, servers.values())


def _names_in(inventory: Inventory) -> Named:
    return cache(partial(linears_named, inventory))


def _select(
    request: Request, config: Config, inventory: Inventory, named: Named, servers: Mapping[str, str]
) -> Selection:
    linears, asked = list(inventory.linears.values()), assign(request, named, inventory)
    plan = dict.fromkeys(inventory.linears, request.format)
    plan |= {name: pin.format for name, pin in asked.pins.items()}
    left = {name: f"--layer {asked.pins[name]}" for name in plan if plan[name] == SOURCE}
    left = _with_their_groups(left | _left_by_choice(request, config, linears, plan), linears)
    wanted = [linear for linear in linears if linear.name not in left]
    grouped = [one for one in wanted if FORMATS[plan[one.name]].weights == INT4_AWQ]
    released = released_groups(config)
    spec = QuantSpec(
        format=request.format,
        method=request.method,
        linears=tuple(linear.name for linear in wanted),
        int4_group=int4_group(request, grouped, released) if grouped else INT4_GROUPS[0],
        rotate=request.rotate,
        kv_cache=request.kv_cache is not None,
        pinned={one.name: plan[one.name] for one in wanted if one.name in asked.pins},
        head=asked.head,
        fold=request.fold,
    )

    refusals.refuse_unloadable(request, config, inventory, wanted)
    layouts = served_layouts(request, _mix(spec, wanted), config, servers)
    unfit = _with_their_groups(misfits(spec, wanted, layouts, config, tp=1), wanted)
    left |= unfit
    chosen = [linear for linear in wanted if linear.name not in unfit]
    if not wanted and all(one.kept or plan[one.name] == SOURCE for one in linears):
        unused = "".join(f" {one.subject}: {one.message}" for one in asked.warnings)
        raise Refusal(
            f"--layer leaves none of the decoder's layers to quantize.{unused}",
            f"Give some a format, as with a last --layer mlp={request.format}.",
        )
    if not chosen:
        reasons = "; ".join(list(dict.fromkeys(left.values()))[:3])
        raise Conflict(f"No layer is left to quantize: {reasons}.", "")
    pinned = {name: format for name, format in spec.pinned.items() if name not in unfit}
    spec = replace(spec, linears=tuple(linear.name for linear in chosen), pinned=pinned)
    if request.has_budget:
        if not spec.searched:
            raise Conflict("--layer pins every layer, so a budget has nothing to decide.", "")
        mix = _mix(spec, chosen)
        wider = wider_candidate(request.engine, request.format, mix, config, request.gpu)
        spec = replace(spec, wider=wider)
        if wider != SOURCE:
            layouts = served_layouts(request, mix.widened(FORMATS[wider]), config, servers)

    refusals.refuse_split_blocks(request, spec, chosen, layouts, config)
    refusals.refuse_misfit_head(spec, inventory.head, layouts, config, request.tp)
    refusals.refuse_impossible_rotation(request, chosen)
    refusals.refuse_unquantized_experts(request, spec, linears, left)
    if request.bits is not None:
        refuse_budget_out_of_range(inventory, spec, request.bits)
    spec = replace(spec, data_free=not _needs_text(spec, layouts.values()))
    warnings = asked.warnings + _warnings(request, spec, layouts, unfit)
    return Selection(spec, layouts, left, warnings)


def _left_by_choice(
    request: Request, config: Config, linears: list[Linear], plan: Mapping[str, str]
) -> dict[str, str]:
    """Where there are several reasons, the one that the user can do least about."""
    left: dict[str, str] = {}
    for glob in reversed(request.exclude):
        left |= {one.name: f"--exclude {glob}" for one in matching(glob, linears)}
    for engine in reversed(request.engine):
        for format in {*plan.values()} - {SOURCE}:
            for glob, reason in required_exclusions(engine, format, config).items():
                own = (one for one in linears if plan[one.name] == format)
                left = {one.name: reason for one in matching(glob, own)} | left
        built = parse_engine(engine).contract.model_class(config)
        plain = (one.name for one in linears if built.leaves_unquantized(one.name))
        left |= dict.fromkeys(plain, f"{engine} {BUILT_UNQUANTIZED}")
    return left | {linear.name: linear.kept for linear in linears if linear.kept}


def _with_their_groups(left: dict[str, str], linears: list[Linear]) -> dict[str, str]:
    """Engines load a fused group as one matrix, so one member that is left leaves them all."""
    reasons = {linear.group: left[linear.name] for linear in linears if linear.name in left}
    return {
        linear.name: left.get(linear.name) or f"fused with a layer that is left: {reason}"
        for linear in linears
        if (reason := reasons.get(linear.group))
    }


def _mix(spec: QuantSpec, linears: list[Linear]) -> Mix:
    places = {one.name: "experts" if is_routed(one) else "dense" for one in linears}
    held = {(places[name], format) for name, format in spec.plan().items()}
    return Mix(
        {FORMATS[format] for place, format in held if place == "dense"},
        {FORMATS[format] for place, format in held if place == "experts"},
        FORMATS[spec.head] if spec.head else None,
        {places[name] for name in spec.searched},
    )


def _needs_text(spec: QuantSpec, layouts: Collection[str]) -> bool:
    """For a fit, a search, smoothing, or a scale for the cache or for some layout's inputs."""
    formats = [FORMATS[name] for name in spec.formats]
    stored = (scheme_in(layout, format) for layout in layouts for format in formats)
    return (
        spec.method != "rtn"
        or spec.wider is not None
        or spec.kv_cache
        or spec.fold
        or any(scheme.inputs and scheme.inputs.global_scale for scheme in stored)
    )


def _warnings(
    request: Request, spec: QuantSpec, layouts: Mapping[str, str], unfit: dict[str, str]
) -> list[Finding]:
    rule, fix = rules.LAYERS_QUANTIZED, "Only fp8 and fp8_dynamic fit every width."
    warnings = rules.summarized(
        rule.warning(name, f"It stays unquantized, as {reason}.", fix)
        for name, reason in unfit.items()
    )
    if request.format not in spec.formats:
        message = "No layer is left in this format, but the result is published under its name."
        fix = f"Give --format one that it holds: {', '.join(sorted(spec.formats))}."
        warnings.append(rule.warning(f"--format {request.format}", message, fix))
    for name in sorted(spec.formats) if request.gpu else ():
        warnings += slow_kernels(FORMATS[name], layouts, str(request.gpu))
    return warnings
