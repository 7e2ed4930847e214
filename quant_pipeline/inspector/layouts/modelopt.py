"""ModelOpt's layout, as of its version 0.49."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.engines.contract import MODELOPT
from quant_pipeline.formats.scheme import (
    DYNAMIC_MXFP4,
    DYNAMIC_MXFP8,
    E2M1,
    FP8,
    FP8_BLOCKS,
    FP8_GROUPS,
    FP8_ROWS,
    FP8_TOKENS,
    INT4_AWQ,
    MXFP4,
    MXFP8,
    NVFP4,
    NVFP4_AWQ,
    W4A8_AWQ,
    W4A8_MXFP4,
    Scheme,
)
from quant_pipeline.inspector.layouts.declaration import (
    FLOATS,
    SCALAR,
    Declaration,
    Expected,
    expected_weight_scale,
    patterns,
)

CONFIG_FILE = "hf_quant_config.json"
# The names of the KV cache scales, relative to an attention module.
CACHE_SCALES = ("k_proj.k_scale", "v_proj.v_scale")
GLOBAL_SCALE, INPUT_GLOBAL_SCALE = "weight_scale_2", "input_scale"

_ALGORITHMS = {
    scheme.name: scheme
    for scheme in (
        Scheme("FP8", FP8, FP8),
        Scheme("FP8_PER_CHANNEL_PER_TOKEN", FP8_ROWS, FP8_TOKENS),
        # "WO" stands for weight-only, but every engine quantizes its activations too.
        Scheme("FP8_PB_WO", FP8_BLOCKS, FP8_GROUPS),
        Scheme("NVFP4", NVFP4, NVFP4),
        Scheme("NVFP4_AWQ", NVFP4_AWQ, NVFP4),
        Scheme("W4A16_NVFP4", NVFP4),
        Scheme("W4A16_AWQ", INT4_AWQ),
        W4A8_AWQ,
        W4A8_MXFP4,
        Scheme("MXFP4", MXFP4, DYNAMIC_MXFP4),
        Scheme("W4A16_MXFP4", MXFP4),
        Scheme("MXFP8", MXFP8, DYNAMIC_MXFP8),
    )
}


def declare(config: Config, other: Config | None = None) -> Declaration:
    """Parse ModelOpt's two configs, and record where they disagree.

    They must agree, because TensorRT-LLM prefers hf_quant_config.json and vLLM prefers config.json.
    """
    facts = _facts(config)
    if facts["quant_algo"] == "MIXED_PRECISION":
        layers, default = facts["quantized_layers"], None
    else:
        layers, default = {}, facts["quant_algo"] and _scheme(facts)
    others = _facts(other) if other else facts
    # Older ModelOpt versions omit the group size and the per-layer formats from config.json.
    differing = [
        key
        for key, value in facts.items()
        if value != others[key]
        and (key not in ("group_size", "quantized_layers") or (value and others[key]))
    ]
    return Declaration(
        MODELOPT,
        partial(_scheme_for, layers, default),
        tuple(dict.fromkeys([default] if default else layers.values())),
        tuple(sorted(facts["exclude_modules"])),
        facts["kv_cache_quant_algo"],
        contradictions=dict.fromkeys(
            differing,
            f"config.json and {CONFIG_FILE} disagree on this key, and engines differ in which they "
            "use.",
        ),
    )


def dimensions(scheme: Scheme, stored: tuple[int, int]) -> tuple[int, int]:
    """Return the rows and columns of a linear layer whose packed codes have this shape."""
    rows, columns = stored
    if scheme.weights.is_integer:
        return 2 * rows, columns
    return rows, 2 * columns if scheme.weights.element is E2M1 else columns


def tensors(scheme: Scheme, rows: int, columns: int) -> dict[str, Expected]:
    """Return every tensor that a linear layer may have, with its codes first."""
    if scheme.weights.is_integer:
        codes = Expected(("U8", "I8"), ((rows // 2, columns),))
    elif scheme.weights.element is E2M1:
        codes = Expected(("U8",), ((rows, columns // 2),))
    else:
        codes = Expected(("F8_E4M3",), ((rows, columns),))
    return {
        "weight": codes,
        "weight_scale": expected_weight_scale(scheme.weights, rows, columns),
        # A format with one scale may store this as a placeholder for an engine's weight mapper.
        GLOBAL_SCALE: Expected(FLOATS, SCALAR, required=scheme.has_two_weight_scales),
        "input_scale": Expected(FLOATS, SCALAR, required=scheme.has_input_scale),
        "pre_quant_scale": Expected(FLOATS, ((columns,),), required=False),
    }


def _facts(config: Config) -> dict[str, Any]:
    """Normalize either of the two configs to the keys of hf_quant_config.json."""
    body = config.get("quantization") or config
    cache = body.get("kv_cache_quant_algo") or body.get("kv_cache_scheme")
    if isinstance(cache, dict):
        cache = "fp8" if cache.get("num_bits") == 8 else "nvfp4"
    layers = body.get("quantized_layers") or {}
    return {
        "quant_algo": body.get("quant_algo") and body["quant_algo"].upper(),
        "group_size": body.get("group_size"),
        "has_zero_point": bool(body.get("has_zero_point")),
        "exclude_modules": set(patterns(body.get("exclude_modules") or body.get("ignore"))),
        "kv_cache_quant_algo": cache and cache.lower(),
        "quantized_layers": {name: _scheme(entry) for name, entry in layers.items()},
    }


def _scheme(entry: Config) -> Scheme:
    label, size = str(entry["quant_algo"]).upper(), entry.get("group_size")
    if label not in _ALGORITHMS or entry.get("has_zero_point"):
        return Scheme(label)
    scheme = _ALGORITHMS[label]
    down, across = scheme.weights.block
    if not size or across is None:
        return scheme
    block = (1 if down == 1 else int(size), int(size))
    return replace(scheme, weights=replace(scheme.weights, block=block))


def _scheme_for(
    layers: dict[str, Scheme], default: Scheme | None, names: Sequence[str]
) -> Scheme | None:
    return next((layers[name] for name in names if name in layers), default)
