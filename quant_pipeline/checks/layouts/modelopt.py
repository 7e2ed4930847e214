"""ModelOpt's layout, as of its version 0.49."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checks.layouts.scheme import (
    FLOATS,
    SCALAR,
    Declaration,
    Expected,
    Scheme,
    patterns,
)
from quant_pipeline.engines.contract import MODELOPT

CONFIG_FILE = "hf_quant_config.json"
# Relative to an attention module.
CACHE_SCALES = ("k_proj.k_scale", "v_proj.v_scale")
GLOBAL_SCALE, INPUT_GLOBAL_SCALE = "weight_scale_2", "input_scale"

_ALGORITHMS = {
    scheme.label: scheme
    for scheme in (
        Scheme("FP8", "fp8", (None, None), "fp8_static"),
        Scheme("FP8_PER_CHANNEL_PER_TOKEN", "fp8", (1, None), "fp8_dynamic", variant="fp8_rows"),
        Scheme("FP8_PB_WO", "fp8", (128, 128), variant="fp8_blocks"),
        Scheme("NVFP4", "nvfp4", (1, 16), "nvfp4"),
        Scheme("NVFP4_AWQ", "nvfp4", (1, 16), "nvfp4", variant="nvfp4_awq"),
        Scheme("W4A16_NVFP4", "nvfp4", (1, 16)),
        Scheme("W4A16_AWQ", "int4_awq", (1, 128)),
        Scheme("W4A8_MXFP4_FP8", "mxfp4", (1, 32), "fp8_dynamic"),
        Scheme("MXFP4", "mxfp4", (1, 32), "mxfp4", variant="mxfp4_w4a4"),
        Scheme("W4A16_MXFP4", "mxfp4", (1, 32), variant="mxfp4_w4a16"),
        Scheme("MXFP8", "mxfp8", (1, 32), "mxfp8"),
    )
}


def declare(config: Config, other: Config | None = None) -> Declaration:
    """TensorRT-LLM prefers hf_quant_config.json and vLLM config.json, so the two must agree."""
    facts = _facts(config)
    if facts["quant_algo"] == "MIXED_PRECISION":
        layers, default = facts["quantized_layers"], None
    else:
        layers, default = {}, facts["quant_algo"] and _scheme(facts)
    others = _facts(other) if other else facts
    # Older releases leave the group size, and a mix's layers, out of config.json.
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
            f"config.json and {CONFIG_FILE} differ on it, and engines differ on which wins.",
        ),
    )


def dimensions(scheme: Scheme, stored: tuple[int, int]) -> tuple[int, int]:
    """The rows and columns of a linear whose codes have this shape."""
    rows, columns = stored
    if scheme.format == "int4_awq":
        return 2 * rows, columns
    return rows, 2 * columns if scheme.format in ("nvfp4", "mxfp4") else columns


def tensors(scheme: Scheme, rows: int, columns: int) -> dict[str, Expected]:
    """Every tensor that a linear may have. The first holds its codes."""
    if scheme.format == "int4_awq":
        codes = Expected(("U8", "I8"), ((rows // 2, columns),))
    elif scheme.format in ("nvfp4", "mxfp4"):
        codes = Expected(("U8",), ((rows, columns // 2),))
    else:
        codes = Expected(("F8_E4M3",), ((rows, columns),))
    return {
        "weight": codes,
        "weight_scale": scheme.weight_scale(rows, columns),
        # Other formats may carry it as a placeholder, which only a weight mapper looks at.
        GLOBAL_SCALE: Expected(FLOATS, SCALAR, required=scheme.format == "nvfp4"),
        "input_scale": Expected(FLOATS, SCALAR, scheme.activations in ("fp8_static", "nvfp4")),
        "pre_quant_scale": Expected(FLOATS, ((columns,),), required=False),
    }


def _facts(config: Config) -> dict[str, Any]:
    """Either config's content, under the keys of hf_quant_config.json."""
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
    if not size or scheme.block[1] is None:
        return scheme
    return replace(scheme, block=(1 if scheme.block[0] == 1 else int(size), int(size)))


def _scheme_for(
    layers: dict[str, Scheme], default: Scheme | None, names: Sequence[str]
) -> Scheme | None:
    return next((layers[name] for name in names if name in layers), default)
