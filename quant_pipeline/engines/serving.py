"""Apply the engines' contracts to a request: choose layouts and exclusions, or refuse it."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import partial

from quant_pipeline.checkpoint.config import Config, has_experts
from quant_pipeline.engines.advice import Conflict, advised
from quant_pipeline.engines.contract import (
    COMPRESSED_TENSORS,
    PLAIN_FP8,
    PLAIN_MXFP4,
    MixLimit,
    Rejects,
    Serves,
    scheme_in,
)
from quant_pipeline.engines.engine import Engine, ignores_rotation, parse_engine
from quant_pipeline.engines.gpus import parse_gpu
from quant_pipeline.engines.layouts import can_hold, stacks_experts
from quant_pipeline.engines.mix import Mix
from quant_pipeline.formats import FORMATS, MXFP4A16, SOURCE
from quant_pipeline.formats.scheme import Scheme
from quant_pipeline.schema.request import Request


def anywhere(formats: Iterable[str], config: Config) -> Mix:
    """Return the mix in which each of `formats` may appear in any part of the decoder."""
    schemes = {FORMATS[name] for name in {*formats} - {SOURCE}}
    if stacks_experts(config) and schemes == {FORMATS["mxfp4"]}:
        return Mix(experts={MXFP4A16})
    if not has_experts(config):
        return Mix(schemes, searched={"dense"})
    return Mix(schemes, schemes, searched={"dense", "experts"})


def layout_for(engine: Engine | str, mix: Mix, config: Config, gpu: str | None = None) -> str:
    """Choose the layout in which to export this mix for the engine, or raise a Conflict."""
    engine = parse_engine(engine)
    obstacles = _obstacles(engine, mix, config, gpu)
    if served := [layout for layout, reason in obstacles.items() if reason is None]:
        usual = [layout for layout in served if layout in engine.contract.schemes]
        return min(usual or served, key=lambda layout: _is_doubted(engine, layout, mix))
    if not obstacles:
        raise Conflict(f"{engine} can't be given this model's 4-bit experts in this mix.", "")
    # Prefer the reason that a different GPU would fix, because that is the most useful to the user.
    reason = max(obstacles.values(), key=lambda reason: "compute capability" in str(reason))
    raise Conflict(f"{engine} {reason}.", "")


def layouts_for(request: Request, mix: Mix, config: Config) -> dict[str, str]:
    """Choose each engine's layout. The first stage records these, and later stages reuse them."""
    layouts = {engine: layout_for(engine, mix, config, request.gpu) for engine in request.engine}
    # If one engine needs the fp8 layout, the others share its files.
    if PLAIN_FP8 in layouts.values():
        for engine in layouts:
            if not _obstacle(parse_engine(engine), PLAIN_FP8, mix, config, request.gpu):
                layouts[engine] = PLAIN_FP8
    return layouts


def _obstacles(engine: Engine, mix: Mix, config: Config, gpu: str | None) -> dict[str, str | None]:
    """Return, for each layout, why the engine cannot serve the mix in it, or None if it can."""
    return {
        layout: _obstacle(engine, layout, mix, config, gpu)
        for layout in (*engine.contract.schemes, *engine.contract.fallback_layouts)
        if can_hold(layout, mix, config)
    }


def _obstacle(engine: Engine, layout: str, mix: Mix, config: Config, gpu: str | None) -> str | None:
    stored = mix.mapped(partial(scheme_in, layout))
    reasons = (limit.reason for limit in broken_limits(engine, layout, stored, config, gpu))
    return next(reasons, None) or scheme_obstacle(engine, layout, stored.schemes, gpu)


def broken_limits(
    engine: Engine, layout: str, mix: Mix, config: Config, gpu: str | None = None
) -> list[MixLimit]:
    return [
        limit
        for limit in engine.contract.mix_limits
        if layout in limit.layouts and limit.applies(mix) and limit.model(config)
        if not (gpu and limit.gpus) or parse_gpu(gpu) in limit.gpus
    ]


def supports(layouts: Mapping[str, str], format: Scheme) -> list[Serves]:
    """Return each engine's requirements for `format`. `layouts` maps engines to layouts."""
    found = (
        parse_engine(engine).contract.support(layout, scheme_in(layout, format))
        for engine, layout in layouts.items()
    )
    return [support for support in found if isinstance(support, Serves)]


def _is_doubted(engine: Engine, layout: str, mix: Mix) -> bool:
    return any(entry.doubt for s in mix.schemes for entry in supports({str(engine): layout}, s))


def scheme_obstacle(
    engine: Engine, layout: str, schemes: Collection[Scheme], gpu: str | None = None
) -> str | None:
    """Return why the engine cannot serve these schemes in this layout for any model, or None."""
    contract = engine.contract
    for scheme in sorted(schemes, key=lambda scheme: scheme.weights.name):
        name, support = _name(scheme), contract.support(layout, scheme)
        if support is None:
            return f"is not known to read {name} in the {layout} layout"
        if isinstance(support, Rejects):
            return f"cannot read {name}: it {support.reason}"
        if needed := _gpu_needed(support, gpu):
            return f"serves {name} on {needed}"
    weights = {scheme.weights.kind for scheme in schemes}
    if len(weights) > 1 and not (layout in contract.mixes and contract.mixes[layout](weights)):
        names = " and ".join(sorted({*map(_name, schemes)}))
        return f"cannot mix {names} in the {layout} layout"
    return None


def _name(scheme: Scheme) -> str:
    """Return the name of the format that has this scheme, or else the name of its weights."""
    matches = (f for f in FORMATS.values() if scheme.is_like(f) or scheme == f.in_modelopt)
    return next((format.name for format in matches), scheme.weights.name)


def _gpu_needed(support: Serves, gpu: str | None) -> str | None:
    """Describe the GPUs that `support` needs, or return None if `gpu` is one of them."""
    if gpu is None:
        return None
    capability, lowest, highest = parse_gpu(gpu), support.lowest_gpu, support.highest_gpu
    if (lowest or 0) <= capability <= (highest or capability):
        return None
    span = f"{lowest} to {highest}" if highest else f"{lowest} and up"
    span = f"{lowest} only" if lowest == highest else span
    name = "the GPU" if gpu == str(capability) else gpu
    return f"compute capability {span}, and {name} has {capability}"


def is_weight_only(engine: Engine | str, layout: str, scheme: Scheme, gpu: str) -> bool:
    """Return whether the engine skips the scheme's activation quantization on this GPU."""
    support = parse_engine(engine).contract.support(layout, scheme)
    needed_capability = isinstance(support, Serves) and support.activations_from
    return scheme.inputs is not None and parse_gpu(gpu) < (needed_capability or 0)


def wider_candidate(
    engines: Iterable[Engine | str], format: str, mix: Mix, config: Config, gpu: str | None = None
) -> str:
    """Return the higher-precision format that the search may mix with `format`.

    It is SOURCE (unquantized) unless every engine can serve the two together.
    """
    wider = FORMATS[format].wider
    served = wider != SOURCE and all(
        None in _obstacles(parse_engine(engine), mix.widened(FORMATS[wider]), config, gpu).values()
        for engine in engines
    )
    return wider if served else SOURCE


def required_exclusions(
    engine: Engine | str, format: str, config: Config, tp: int = 1, layout: str | None = None
) -> dict[str, str]:
    """Return globs of the layers that the engine needs unquantized, each with its reason."""
    engine, weights = parse_engine(engine), FORMATS[format].weights.kind
    return {
        exclusion.glob: f"{engine} {exclusion.reason}"
        for exclusion in engine.contract.exclusions_for(config, tp)
        if weights in exclusion.weights and not (layout == PLAIN_FP8 and weights in exclusion.loads)
    }


def required_placeholders(engine: Engine | str, config: Config) -> dict[str, str]:
    """Return the tensors that the engine needs on every quantized layer, each with its reason.

    Where the format has no such tensor, the export writes a float32 1.
    """
    engine = parse_engine(engine)
    return {
        placeholder.tensor: f"{engine} {placeholder.reason}"
        for placeholder in engine.contract.placeholders
        if placeholder.model(config)
    }


def engine_aliases(
    engines: Iterable[Engine], layout: str, config: Config, layer: str, optional: bool = True
) -> list[str]:
    """Return the engines' own names for a layer, which the quantization config must also list."""
    names = []
    for engine in engines:
        name = layer
        for alias in engine.contract.aliases:
            applies = layout in alias.layouts and (optional or not alias.optional)
            if applies and re.search(alias.old, name) and alias.model(config):
                name = re.sub(alias.old, alias.new, name, count=1)
        names.append(name)
    return [name for name in names if name != layer]


def refuse_unservable(
    request: Request, config: Config, servers: Mapping[str, str] | None = None
) -> None:
    """Refuse, with advice, a request that the model's config alone shows to be unservable."""
    servers = servers or {}

    def attempt(changed: Request) -> None:
        served_layouts(changed, anywhere([changed.format], config), config, servers)

    advised(request, attempt, servers.values())


def served_layouts(
    request: Request, mix: Mix, config: Config, servers: Mapping[str, str]
) -> dict[str, str]:
    """Return each engine's layout, or refuse a mix, GPU, rotation or KV cache that it can't serve.

    `servers` maps each engine that the load test would start on this machine to its GPU.
    """
    if request.gpu:
        parse_gpu(request.gpu)
    layouts = layouts_for(request, mix, config)
    for text, layout in layouts.items():
        engine = parse_engine(text)
        if engine.contract.needs_remote_code(config) and not request.trust_remote_code:
            raise Conflict(
                f"{engine} reads this model's config only with the model's own code.",
                "Or read that code, and pass --trust-remote-code.",
            )
        if request.rotate and (reason := rotation_obstacle(engine, layout, request.tp)):
            raise Conflict(f"{engine} {reason}.", "")
        if request.require_ran and ignores_rotation(engine, request):
            raise Conflict(
                f"{engine} is required to run, but ignores a rotation when users load the "
                "checkpoint.",
                "",
            )
        if request.kv_cache and layout in (PLAIN_FP8, PLAIN_MXFP4):
            raise Conflict(
                f"{engine} needs the {layout} layout here, which holds no KV cache scales.", ""
            )
        if reason := _cache_obstacle(engine, request, config, request.gpu):
            raise Conflict(f"{engine} {reason}.", "")
        if gpu := servers.get(engine.name):
            schemes = [scheme_in(layout, format) for format in mix.schemes]
            reason = scheme_obstacle(engine, layout, schemes, gpu)
            if reason := reason or _cache_obstacle(engine, request, config, gpu):
                raise Conflict(
                    f"{engine} {reason}, so its load test on this machine would fail.",
                    f"On a machine where {engine.name} is not configured, its verdict is "
                    "`contract` instead.",
                )
    return layouts


def rotation_obstacle(engine: Engine, layout: str, tp: int) -> str | None:
    support = engine.contract.rotation
    if isinstance(support, Rejects):
        return support.reason
    if layout != COMPRESSED_TENSORS:
        return f"needs the {layout} layout here, which cannot describe a rotation"
    if tp > 1 and engine.contract.shards:
        return "refuses tensor parallelism for a rotated layer"
    return None


def _cache_obstacle(
    engine: Engine, request: Request, config: Config, gpu: str | None
) -> str | None:
    if not request.kv_cache:
        return None
    support = engine.contract.kv_cache_for(config)
    if isinstance(support, Rejects):
        return support.reason
    needed = _gpu_needed(support, gpu)
    return f"supports an FP8 KV cache on {needed}" if needed else None
