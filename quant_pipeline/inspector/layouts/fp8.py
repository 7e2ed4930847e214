"""The `quant_method: fp8` layout, in which DeepSeek, Qwen and Mistral publish FP8 weights."""

from collections.abc import Set
from dataclasses import replace

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.engines.contract import PLAIN_FP8
from quant_pipeline.formats.scheme import FP8, FP8_BLOCKS, FP8_GROUPS, FP8_INV, FP8_TOKENS, Scheme
from quant_pipeline.inspector.layouts.declaration import (
    FLOATS,
    SCALAR,
    WEIGHT_SCALES,
    Declaration,
    Expected,
    patterns,
)

# The names of the KV cache scales, relative to an attention module.
CACHE_SCALES = ("k_scale", "v_scale")
GLOBAL_SCALE, INPUT_GLOBAL_SCALE = "weight_scale", "input_scale"


def declare(config: Config, leaves: Set[str]) -> Declaration:
    """Parse the config, using `leaves` (the last parts of tensor names) for what it leaves out."""
    scheme = _scheme(config, leaves)
    has_cache = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    return Declaration(
        PLAIN_FP8,
        # No server quantizes the head in this layout, and many configs don't list it.
        lambda names: None if names[0].endswith("lm_head") else scheme,
        (scheme,),
        patterns(config.get("ignored_layers") or config.get("modules_to_not_convert")),
        "the fp8 layout" if has_cache or {"k_scale", "kv_scale"} & leaves else None,
    )


def dimensions(scheme: Scheme, stored: tuple[int, int]) -> tuple[int, int]:
    return stored


def tensors(scheme: Scheme, rows: int, columns: int) -> dict[str, Expected]:
    """Return every tensor that a layer may have.

    Despite its name, `weight_scale_inv` multiplies.
    """
    weights = scheme.weights
    grid = (weights.scale_grid(rows, columns),) if weights.scale_type else SCALAR
    scale = "weight_scale" if weights is FP8 else "weight_scale_inv"
    expected = {
        "weight": Expected(("F8_E4M3",), ((rows, columns),)),
        scale: Expected((*FLOATS, "F8_E8M0"), grid),
    }
    if scheme.has_input_scale:
        name = "activation_scale" if weights is FP8_INV else "input_scale"
        expected[name] = Expected(FLOATS, SCALAR)
    return expected


def _scheme(config: Config, leaves: Set[str]) -> Scheme:
    activations = config.get("activation_scheme", "dynamic")
    if activations not in ("static", "dynamic"):
        raise ValueError(f"activation_scheme is {activations!r}, and not static or dynamic")
    usual = {"fmt": ("e4m3", "float8_e4m3fn"), "store_dtype": ("fp8",), "expert_dtype": ("fp8",)}
    for key, values in usual.items():
        if config.get(key) and config[key] not in values:
            return Scheme(f"fp8 with {key} {config[key]}")
    if {"scale", "qscale_weight"} & leaves and not {*WEIGHT_SCALES} & leaves:
        return Scheme("fp8 with nonstandard names for scales")
    if "down_proj_scale_inv" in leaves:  # This is how transformers saves experts.
        return Scheme("fp8 with the experts' scales stacked")
    if config.get("weight_block_size") is None:
        weights = FP8_INV if "weight_scale_inv" in leaves else FP8
        return Scheme("fp8 by tensor", weights, FP8 if activations == "static" else FP8_TOKENS)
    down, across = map(int, config["weight_block_size"])
    if min(down, across) < 1:
        raise ValueError("weight_block_size is not positive")
    inputs = FP8 if activations == "static" else replace(FP8_GROUPS, block=(1, across))
    return Scheme(f"fp8 by {down} x {across}", replace(FP8_BLOCKS, block=(down, across)), inputs)
