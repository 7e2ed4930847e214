"""compressed-tensors' layout, as of its version 0.21."""

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checks.layouts.scheme import (
    FLOATS,
    SCALAR,
    Activations,
    Declaration,
    Expected,
    Rotation,
    Scheme,
    patterns,
)
from quant_pipeline.engines.contract import COMPRESSED_TENSORS
from quant_pipeline.engines.matching import exact_or_regex

# Relative to an attention module.
CACHE_SCALES = ("k_scale", "v_scale")
GLOBAL_SCALE, INPUT_GLOBAL_SCALE = "weight_global_scale", "input_global_scale"

# The values of `format` that can describe each format, and the `scale_dtype` that it needs.
_PACKINGS = {
    "fp8": (("float-quantized", "naive-quantized"), None),
    "nvfp4": (("nvfp4-pack-quantized",), "float8_e4m3fn"),
    "int4_awq": (("pack-quantized",), None),
    "mxfp4": (("mxfp4-pack-quantized",), "uint8"),
    "mxfp8": (("mxfp8-quantized",), "uint8"),
}
_KNOWN_PACKINGS = {packing for packings, _ in _PACKINGS.values() for packing in packings}


def declare(config: Config) -> Declaration:
    targets: dict[str, Scheme] = {}
    contradictions = {}
    for name, group in (config.get("config_groups") or {}).items():
        if isinstance(group, list):  # The name of a preset, and its targets.
            targets |= dict.fromkeys(patterns(group), Scheme(name))
        elif group.get("weights"):
            packing = group.get("format") or config.get("format")
            scheme = _scheme(group, packing)
            targets |= dict.fromkeys(patterns(group["targets"]), scheme)
            if contradiction := _contradiction(scheme, group["weights"], packing):
                contradictions[f"config_groups.{name}"] = contradiction
    excluded = patterns(config.get("ignore"))
    cache = config.get("kv_cache_scheme")
    return Declaration(
        COMPRESSED_TENSORS,
        partial(_scheme_for, targets, sorted(t for t in targets if t.startswith("re:"))),
        tuple(dict.fromkeys(targets.values())),
        excluded,
        cache and ("fp8" if _is_static_fp8(cache) else _label(cache)),
        _rotations(config.get("transform_config") or {}),
        contradictions,
    )


def dimensions(scheme: Scheme, stored: tuple[int, int]) -> tuple[int, int]:
    """The rows and columns of a linear whose codes have this shape."""
    return stored[0], stored[1] * {"nvfp4": 2, "mxfp4": 2, "int4_awq": 8}.get(str(scheme.format), 1)


def tensors(scheme: Scheme, rows: int, columns: int) -> dict[str, Expected]:
    """Every tensor that a linear may have. The first holds its codes."""
    if scheme.format == "int4_awq":
        expected = {
            "weight_packed": Expected(("I32",), ((rows, columns // 8),)),
            "weight_shape": Expected(("I64", "I32"), ((2,),)),
        }
    elif scheme.format in ("nvfp4", "mxfp4"):
        expected = {"weight_packed": Expected(("U8",), ((rows, columns // 2),))}
    else:
        expected = {"weight": Expected(("F8_E4M3",), ((rows, columns),))}
    expected["weight_scale"] = scheme.weight_scale(rows, columns)
    if not scheme.symmetric:
        packed = (math.ceil(rows / 8), scheme.scale_grid(rows, columns)[1])
        expected["weight_zero_point"] = Expected(("I32",), (packed,))
    if scheme.format == "nvfp4":
        expected[GLOBAL_SCALE] = Expected(FLOATS, SCALAR)
    if scheme.activations == "nvfp4":
        expected[INPUT_GLOBAL_SCALE] = Expected(FLOATS, SCALAR)
    if scheme.activations == "fp8_static":
        expected["input_scale"] = Expected(FLOATS, SCALAR)
    return expected


def _scheme_for(
    targets: dict[str, Scheme], regexes: list[str], names: Sequence[str]
) -> Scheme | None:
    """An exact name wins over a regular expression, and that over the class."""
    matches = [name for name in names if name in targets]
    matches += [regex for name in names for regex in regexes if re.match(regex[3:], name)]
    return targets.get(matches[0] if matches else "Linear")


def _scheme(group: Config, packing: str | None) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations")
    label = _label(weights) + (f" with {_label(inputs)} inputs" if inputs else "")
    element, size = _element(weights), weights.get("group_size")
    size = None if size == -1 else size
    strategy = weights.get("strategy") or ("group" if size else "tensor")
    activations = _activations(inputs) if inputs else None
    # Reordered groups carry an index, and other packings (dense, sparse) other tensors.
    exotic = weights.get("actorder") in ("group", "dynamic", True) or weights.get("dynamic")
    if exotic or packing not in _KNOWN_PACKINGS or (inputs and not activations):
        return Scheme(f"{label}, packed as {packing}")
    if element == ("int", 4) and strategy in ("group", "channel") and not inputs:
        return Scheme(label, "int4_awq", (1, size), symmetric=weights.get("symmetric", True))
    if not weights.get("symmetric", True):
        return Scheme(f"asymmetric {label}")
    if element == ("float", 8) and strategy == "tensor":
        return Scheme(label, "fp8", (None, None), activations)
    if element == ("float", 8) and strategy == "channel":
        return Scheme(label, "fp8", (1, None), activations, variant="fp8_rows")
    if element == ("float", 8) and strategy == "block":
        down, across = map(int, weights["block_structure"])
        return Scheme(label, "fp8", (down, across), activations, variant="fp8_blocks")
    format = _BLOCK_FORMATS.get((*element, size))
    is_mxfp8 = packing == "mxfp8-quantized" or "uint8" in str(weights.get("scale_dtype"))
    if format is None or (format == "mxfp8" and not is_mxfp8):
        return Scheme(label)
    return Scheme(label, format, (1, size), activations)


_BLOCK_FORMATS: dict[tuple[Any, ...], Activations] = {
    ("float", 4, 16): "nvfp4",
    ("float", 4, 32): "mxfp4",
    ("float", 8, 32): "mxfp8",
}


def _activations(inputs: Config) -> Activations | None:
    if _is_static_fp8(inputs):
        return "fp8_static"
    blocks = _BLOCK_FORMATS.get((*_element(inputs), inputs.get("group_size")))
    is_dynamic_fp8 = _element(inputs) == ("float", 8) and inputs.get("dynamic")
    return blocks or ("fp8_dynamic" if is_dynamic_fp8 else None)


def _contradiction(scheme: Scheme, weights: Config, packing: str | None) -> str | None:
    if scheme.format is None:
        return None
    packings, needed = _PACKINGS[scheme.format]
    declared = str(weights.get("scale_dtype") or needed).removeprefix("torch.")
    if packing not in packings:
        return f"It describes {scheme.format} weights, but gives their format as {packing}."
    if needed and declared != needed:
        return f"It declares {declared} scales, but {scheme.format} stores them as {needed}."
    return None


def _rotations(config: Config) -> tuple[Rotation, ...]:
    return tuple(
        Rotation(
            partial(_is_target, patterns(step["targets"]), patterns(step.get("ignore"))),
            scheme.get("head_dim"),
            known=(scheme["type"], step["location"]) == ("hadamard", "input")
            and not (scheme.get("randomize") or scheme.get("requires_grad")),
        )
        for scheme in (config.get("config_groups") or {}).values()
        for step in scheme["apply"]
        # Transforms of the weights are already in the files.
        if not step["location"].startswith("weight_")
    )


def _is_target(targets: Sequence[str], ignored: Sequence[str], name: str) -> bool:
    targeted = "Linear" in targets or exact_or_regex(name, targets)
    return targeted and not exact_or_regex(name, ignored)


def _element(arguments: Config) -> tuple[str, int]:
    return arguments.get("type", "int"), arguments.get("num_bits", 8)


def _is_static_fp8(arguments: Config) -> bool:
    per_tensor = arguments.get("strategy") in ("tensor", None)
    return _element(arguments) == ("float", 8) and per_tensor and not arguments.get("dynamic")


def _label(arguments: Config) -> str:
    kind, bits = _element(arguments)
    return f"{kind}{bits} by {arguments.get('group_size') or arguments.get('strategy') or 'tensor'}"
