"""Turn a request into a recipe, by the model's real dimensions and the engines' contracts."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from quant_pipeline import rules
from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.checkpoint.source_files import refuse_unmerged_adapter
from quant_pipeline.engines.advice import Conflict, advised, works
from quant_pipeline.engines.contract import BUILT_UNQUANTIZED
from quant_pipeline.engines.doubts import stray_tensors
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.engines.serving import required_exclusions, served_layouts, wider_candidate
from quant_pipeline.engines.sharding import head_obstacles, shard_obstacle
from quant_pipeline.errors import Refusal
from quant_pipeline.facts import RecipeFacts
from quant_pipeline.findings import Finding, Outcome
from quant_pipeline.formats import FORMATS, with_group
from quant_pipeline.formats.scheme import FP8, Quantizer
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.models.inventory import Inventory, Linear, take_inventory
from quant_pipeline.models.skeleton import build_skeleton
from quant_pipeline.planning.bits import refuse_budget_out_of_range
from quant_pipeline.planning.dimensions import describe_layers, measure, unreachable_weights
from quant_pipeline.recipe import Recipe
from quant_pipeline.request import Request

INT4_GROUPS = (128, 64, 32)


@dataclass(frozen=True)
class Selection:
    recipe: Recipe
    # By engine.
    layouts: dict[str, str]
    # Why each linear that is not in the recipe stays as it is.
    left: dict[str, str]
    warnings: list[Finding]


def make_recipe(request: Request, config_folder: Path) -> Recipe:
    return select(request, read_config(config_folder), take_inventory(config_folder)).recipe


def assess(request: Request, config_folder: Path) -> Outcome:
    """The recipe, with what `plan` and the estimates need to know of the model."""
    skeleton = build_skeleton(config_folder)
    skeleton.tie_weights()
    inventory = take_inventory(config_folder, skeleton)
    config = read_config(config_folder)
    refuse_unmerged_adapter(inventory.unloaded)
    selection = select(request, config, inventory)
    facts: RecipeFacts = {
        "recipe": asdict(selection.recipe),
        "layouts": selection.layouts,
        "layers": describe_layers(inventory, selection.left),
        "dimensions": asdict(measure(skeleton, inventory, selection.recipe)),
    }
    if inventory.unloaded:
        facts["unloaded"] = value_digest(inventory.unloaded)
        facts["strays"] = stray_tensors(config, inventory.unloaded)[:1]
    findings = selection.warnings + unreachable_weights(skeleton, inventory)
    return Outcome(facts, {"request_is_feasible": findings})


def select(
    request: Request, config: Config, inventory: Inventory, servers: Mapping[str, str] | None = None
) -> Selection:
    """Decide which linears to quantize and how, or refuse the request.

    `servers` has the GPU of each engine that the load test would start here.
    """
    servers = servers or {}
    attempt = partial(_select, config=config, inventory=inventory, servers=servers)
    _refuse_uneven_ranks(request, config, inventory, attempt)
    return advised(request, attempt, servers.values())


def _select(
    request: Request, config: Config, inventory: Inventory, servers: Mapping[str, str]
) -> Selection:
    layouts = served_layouts(request, config, servers)
    linears = list(inventory.linears.values())

    left = _with_their_groups(_left_by_choice(request, config, linears), linears)
    wanted = [linear for linear in linears if linear.name not in left]
    group = _int4_group(request, wanted)
    quantizer = with_group(FORMATS[request.format], group).weights
    misfits = _with_their_groups(_misfits(quantizer, wanted), wanted)
    left |= misfits
    chosen = [linear for linear in wanted if linear.name not in misfits]
    if not chosen:
        reasons = "; ".join(list(dict.fromkeys(left.values()))[:3])
        raise Conflict(f"No layer is left to quantize: {reasons}.", "")
    _refuse_split_blocks(request, quantizer.block[1], chosen)
    _refuse_impossible_rotation(request, chosen)
    _refuse_unquantized_experts(request, linears, left)

    wider = wider_candidate(request.engine, request.format, config, request.gpu)
    recipe = Recipe(
        format=request.format,
        method=request.method,
        linears=tuple(linear.name for linear in chosen),
        wider=wider if request.has_budget else None,
        int4_group=group,
        rotate=request.rotate,
        kv_cache=request.kv_cache is not None,
    )
    if request.bits is not None:
        refuse_budget_out_of_range(inventory, recipe, request.bits)
    return Selection(recipe, layouts, left, _warnings(request, misfits, linears))


def _left_by_choice(request: Request, config: Config, linears: list[Linear]) -> dict[str, str]:
    globs = {glob: f"--exclude {glob}" for glob in request.exclude}
    for engine in request.engine:
        globs |= required_exclusions(engine, request.format, config)
    left = {linear.name: linear.kept for linear in linears if linear.kept}
    for engine in request.engine:
        built = parse_engine(engine).contract.model_class(config)
        plain = (one.name for one in linears if built.leaves_unquantized(one.name))
        left = dict.fromkeys(plain, f"{engine} {BUILT_UNQUANTIZED}") | left
    for glob, reason in globs.items():
        left = dict.fromkeys(_matching(glob, linears), reason) | left
    return left


def _matching(glob: str, linears: list[Linear]) -> list[str]:
    """A glob may name any run of whole parts: `down_proj`, `layers.0` or `*.mlp.*`."""
    return [linear.name for linear in linears if fnmatchcase(f".{linear.name}.", f"*.{glob}.*")]


def _with_their_groups(left: dict[str, str], linears: list[Linear]) -> dict[str, str]:
    """Engines load a fused group as one matrix, so one member that is left leaves them all."""
    reasons = {linear.group: left[linear.name] for linear in linears if linear.name in left}
    return {
        linear.name: left.get(linear.name) or f"fused with a layer that is left: {reason}"
        for linear in linears
        if (reason := reasons.get(linear.group))
    }


def _int4_group(request: Request, linears: list[Linear]) -> int:
    """The largest of the groups that fit the most weights, on every engine and every rank."""
    if not FORMATS[request.format].weights.is_integer:
        return INT4_GROUPS[0]
    accepted = [parse_engine(engine).contract.int4_groups for engine in request.engine]
    groups = [size for size in INT4_GROUPS if all(size in own or not own for own in accepted)]

    def weights_that_fit(size: int) -> int:
        fitting = (linear for linear in linears if not _obstacle(linear, size, request.tp))
        return sum(linear.rows * linear.columns for linear in fitting)

    return max(groups, key=weights_that_fit)


def _misfits(quantizer: Quantizer, linears: list[Linear]) -> dict[str, str]:
    misfits, (down, across) = {}, quantizer.block
    for linear in linears:
        if reason := _obstacle(linear, across, tp=1):
            misfits[linear.name] = reason
        elif linear.rows % (down or 1):
            misfits[linear.name] = f"its {linear.rows} outputs do not make whole blocks of {down}"
        elif quantizer.is_integer and linear.rows % 2:
            misfits[linear.name] = f"its {linear.rows} outputs cannot be packed in pairs"
    return misfits


def _refuse_uneven_ranks(
    request: Request, config: Config, inventory: Inventory, attempt: Callable[[Request], Selection]
) -> None:
    def obstacles(ranks: int) -> dict[str, str]:
        return head_obstacles(config, ranks) | _obstacles(inventory.linears.values(), None, ranks)

    for subject, reason in obstacles(request.tp).items():
        even = [ranks for ranks in range(1, 17) if not obstacles(ranks)]
        # With none that works, another option is at fault too, and its own refusal comes next.
        sizes = [ranks for ranks in even if works(request, attempt, {"tp": ranks})] or even
        fix = f"Give --tp a size that divides the model: {', '.join(map(str, sizes))}."
        raise Refusal(f"--tp {request.tp} does not suit {subject}: {reason}.", fix)


def _refuse_split_blocks(request: Request, block: int | None, linears: list[Linear]) -> None:
    for name, reason in (split := _obstacles(linears, block, request.tp)).items():
        leaves = " --exclude ".join(sorted({name.rpartition(".")[2] for name in split}))
        raise Conflict(
            f"With --tp {request.tp}, {request.format} does not fit {name}: {reason}.",
            f"The blocks may also fit with a smaller --tp, or --exclude {leaves}.",
        )


def _refuse_impossible_rotation(request: Request, linears: list[Linear]) -> None:
    if request.rotate is None:
        return
    if any(linear.expert is not None for linear in linears):
        raise Conflict(
            "No engine rotates the inputs of routed experts: they would silently skip it.", ""
        )
    for engine in map(parse_engine, request.engine):
        for leaf in engine.contract.cannot_rotate:
            if _matching(leaf, linears):
                raise Conflict(
                    f"{engine} fails to load a rotated {leaf}.", f"Or add --exclude {leaf}."
                )
    for name, reason in _obstacles(linears, request.rotate, request.tp).items():
        size = request.rotate
        while size > 1 and _obstacles(linears, size, request.tp):
            size //= 2
        raise Refusal(
            f"--rotate {request.rotate} does not fit {name}: {reason}.",
            f"The largest rotation that fits is --rotate {size}." if size > 1 else "Drop --rotate.",
        )


def _refuse_unquantized_experts(
    request: Request, linears: list[Linear], left: dict[str, str]
) -> None:
    """transformers unpacks every expert that has a tensor of its own, quantized or not."""
    if FORMATS[request.format].weights is FP8 or all(
        parse_engine(e).name != "transformers" for e in request.engine
    ):
        return
    separate = [one for one in linears if one.expert is not None and one.source == one.weight]
    stays = next((left[one.name] for one in separate if one.name in left), None)
    if stays or (separate and request.has_budget):
        raise Conflict(
            f"transformers decodes the experts of every layer as {request.format}, and fails on "
            f"any that stay unquantized ({stays or 'a budget may leave some so'}).",
            "",
        )


def _obstacle(linear: Linear, block: int | None, tp: int) -> str | None:
    return shard_obstacle(linear.name, linear.rows, linear.columns, block, tp)


def _obstacles(linears: Iterable[Linear], block: int | None, tp: int) -> dict[str, str]:
    return {one.name: reason for one in linears if (reason := _obstacle(one, block, tp))}


def _warnings(request: Request, misfits: dict[str, str], linears: list[Linear]) -> list[Finding]:
    # Not refusals: a watch list gives one set of globs to models of many kinds.
    unused = [
        rules.LAYERS_QUANTIZED.warning(
            f"--exclude {glob}",
            "It matches no linear layer of the decoder, and nothing else is ever quantized.",
            f"Names look like {linears[0].name}.",
        )
        for glob in request.exclude
        if not _matching(glob, linears)
    ]
    left = [
        rules.LAYERS_QUANTIZED.warning(
            name, f"It stays unquantized, as {reason}.", "Only fp8 fits every width."
        )
        for name, reason in misfits.items()
    ]
    return unused + rules.summarized(left)
