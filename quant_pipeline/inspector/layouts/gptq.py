"""GPTQ's layout, which AutoGPTQ, GPTQModel and AutoRound write. Matrices are [input, output]."""

import math
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from functools import cache

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checkpoint.integer_config import GPTQ, IntegerConfig, IntegerWeights
from quant_pipeline.formats.scheme import INT4_AWQ, INT8_PACKED, Scheme
from quant_pipeline.inspector.layouts.declaration import FLOATS, Declaration, Expected, patterns

# This layout has no per-tensor scales and no KV cache scales.
CACHE_SCALES: tuple[str, ...] = ()
GLOBAL_SCALE = INPUT_GLOBAL_SCALE = ""


def declare(config: Config, packed: Set[str]) -> Declaration:
    """Parse a config of GPTQ, AWQ or AutoRound. `packed` names the layers that have a `qweight`."""
    parsed = IntegerConfig(config)
    excluded = patterns(config.get("modules_to_not_convert"))
    expects_codes = _expects_codes(config, packed, excluded)

    def scheme_for(names: Sequence[str]) -> Scheme | None:
        weights = parsed.weights(names) if expects_codes(names[0]) else None
        return _scheme(weights) if weights else None

    schemes = tuple(dict.fromkeys(map(_scheme, parsed.all_weights())))
    return Declaration(parsed.layout, scheme_for, schemes, excluded, None, integers=parsed)


def dimensions(scheme: Scheme, stored: tuple[int, int]) -> tuple[int, int]:
    return stored[1], stored[0] * codes_per_word(scheme)


def tensors(scheme: Scheme, rows: int, columns: int) -> dict[str, Expected]:
    """Return every tensor that a linear layer may have, with its codes first."""
    return {
        "qweight": Expected(("I32",), ((columns // codes_per_word(scheme), rows),)),
        **group_tensors(scheme, rows, columns),
        "g_idx": Expected(("I32", "I64"), ((columns,),), required=scheme.weights.act_order),
    }


def group_tensors(scheme: Scheme, rows: int, columns: int) -> dict[str, Expected]:
    """Return the scales and the zero points, which are stored even for symmetric weights."""
    groups = scheme.weights.scale_grid(rows, columns)[1]
    return {
        "scales": Expected(FLOATS, ((groups, rows),)),
        "qzeros": Expected(("I32",), ((groups, math.ceil(rows / codes_per_word(scheme))),)),
    }


def codes_per_word(scheme: Scheme) -> int:
    return 32 // scheme.weights.element.bits


def _expects_codes(
    config: Config, packed: Set[str], excluded: Sequence[str]
) -> Callable[[str], bool]:
    """Return a test of whether loaders build a layer quantized, before per-layer rules apply."""
    groups = config.get("modules_in_block_to_quantize") or []
    listed = [n for group in groups for n in (group if isinstance(group, list) else [group])]

    def expects_codes(name: str) -> bool:
        if name.endswith("lm_head"):
            return bool(config.get("lm_head")) or "lm_head" in (config.get("extra_config") or ())
        if listed:
            return any(part in name for part in listed)
        # Without a list of either kind, servers go by the tensors that are stored.
        return bool(excluded) or name in packed

    return expects_codes


@cache
def _scheme(weights: IntegerWeights) -> Scheme:
    if weights.unreadable:
        return Scheme(f"{weights.layout} with {weights.unreadable}")
    quantizer = replace(
        INT4_AWQ if weights.bits == 4 else INT8_PACKED,
        block=(1, weights.group_size),
        symmetric=weights.symmetric,
        act_order=weights.act_order and weights.layout == GPTQ,
    )
    return Scheme(f"int{weights.bits} by {weights.group_size or 'channel'}", quantizer)
