"""compressed-tensors' layout, as of its version 0.21."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.engines.contract import COMPRESSED_TENSORS
from quant_pipeline.engines.matching import exact_or_regex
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
    INT4_BYTES,
    INT8_BYTES,
    INT8_PACKED,
    INT8_TOKENS,
    MXFP4,
    MXFP8,
    NVFP4,
    STATIC_INT8,
    Quantizer,
    Scheme,
)
from quant_pipeline.inspector.layouts.declaration import (
    FLOATS,
    SCALAR,
    Declaration,
    Expected,
    Rotation,
    expected_weight_scale,
    patterns,
)

# The names of the KV cache scales, relative to an attention module.
CACHE_SCALES = ("k_scale", "v_scale")
GLOBAL_SCALE, INPUT_GLOBAL_SCALE = "weight_global_scale", "input_global_scale"

# For each weight quantizer, the valid values of `format` and the required `scale_dtype`.
_PACKINGS = {
    **dict.fromkeys((FP8, FP8_ROWS, FP8_BLOCKS), (("float-quantized", "naive-quantized"), None)),
    NVFP4: (("nvfp4-pack-quantized",), "float8_e4m3fn"),
    **dict.fromkeys((INT4_AWQ, INT8_PACKED), (("pack-quantized",), None)),
    INT4_BYTES: (("int-quantized",), None),
    INT8_BYTES: (("int-quantized", "naive-quantized"), None),
    MXFP4: (("mxfp4-pack-quantized",), "uint8"),
    MXFP8: (("mxfp8-quantized",), "uint8"),
}
_KNOWN_PACKINGS = {packing for packings, _ in _PACKINGS.values() for packing in packings}
# Maps an integer's bits, and whether it is packed, to its weights and their possible activations.
_INTEGERS = {
    (4, True): (INT4_AWQ, (None, FP8_TOKENS)),
    (4, False): (INT4_BYTES, (None, FP8_TOKENS)),
    (8, True): (INT8_PACKED, (None,)),
    (8, False): (INT8_BYTES, (INT8_TOKENS, STATIC_INT8)),
}
# Maps the config's (type, num_bits, group_size) to quantizers for weights and activations.
_BY_GROUP: dict[tuple[Any, ...], tuple[Quantizer, Quantizer]] = {
    ("float", 4, 16): (NVFP4, NVFP4),
    ("float", 4, 32): (MXFP4, DYNAMIC_MXFP4),
    ("float", 8, 32): (MXFP8, DYNAMIC_MXFP8),
}
# The weights that each `format` can hold, from `can_compress` in compressed-tensors' compressors.
# NVFP4 and the MX formats have no zero point.
_HOLDS: dict[str | None, Config] = {
    "float-quantized": {"type": "float", "num_bits": 8},
    "pack-quantized": {"type": "int"},
    "nvfp4-pack-quantized": {"type": "float", "num_bits": 4, "group_size": 16, "symmetric": True},
    "mxfp4-pack-quantized": {"type": "float", "num_bits": 4, "group_size": 32, "symmetric": True},
    "mxfp8-quantized": {"type": "float", "num_bits": 8, "group_size": 32, "symmetric": True},
}
_DEFAULTS = {"type": "int", "num_bits": 8, "symmetric": True}
_FLOAT_BITS = (4, 6, 8, 16)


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
            contradiction = _contradiction(scheme, group["weights"], packing)
            if contradiction := contradiction or _impossibility(group, packing):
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
    """Return the rows and columns of a linear layer whose packed codes have this shape."""
    return stored[0], stored[1] * _codes_per_element(scheme.weights)


def tensors(scheme: Scheme, rows: int, columns: int) -> dict[str, Expected]:
    """Return every tensor that a linear layer may have, with its codes first."""
    weights, count = scheme.weights, _codes_per_element(scheme.weights)
    if weights.kind in (INT4_BYTES, INT8_BYTES):
        expected = {"weight": Expected(("I8",), ((rows, columns),))}
    elif weights.is_integer:
        expected = {
            "weight_packed": Expected(("I32",), ((rows, columns // count),)),
            "weight_shape": Expected(("I64", "I32"), ((2,),)),
        }
    elif weights.element is E2M1:
        expected = {"weight_packed": Expected(("U8",), ((rows, columns // 2),))}
    else:
        expected = {"weight": Expected(("F8_E4M3",), ((rows, columns),))}
    expected["weight_scale"] = expected_weight_scale(weights, rows, columns)
    if not weights.symmetric:
        packed = (math.ceil(rows / count), weights.scale_grid(rows, columns)[1])
        expected["weight_zero_point"] = Expected(("I32",), (packed,))
    if weights.act_order:
        expected["weight_g_idx"] = Expected(("I32", "I64"), ((columns,),))
    if weights is NVFP4:
        expected[GLOBAL_SCALE] = Expected(FLOATS, SCALAR)
    if scheme.inputs is NVFP4:
        expected[INPUT_GLOBAL_SCALE] = Expected(FLOATS, SCALAR)
    if scheme.inputs in (FP8, STATIC_INT8):
        expected["input_scale"] = Expected(FLOATS, SCALAR)
    return expected


def _codes_per_element(weights: Quantizer) -> int:
    if weights.kind in (INT4_AWQ, INT8_PACKED):
        return 32 // weights.element.bits
    return 2 if weights.element is E2M1 else 1


def _scheme_for(
    targets: dict[str, Scheme], regexes: list[str], names: Sequence[str]
) -> Scheme | None:
    """Find a layer's scheme: by exact name, then by regular expression, then by class."""
    matches = [name for name in names if name in targets]
    matches += [regex for name in names for regex in regexes if re.match(regex[3:], name)]
    return targets.get(matches[0] if matches else "Linear")


def _scheme(group: Config, packing: str | None) -> Scheme:
    """Translate a config group into a scheme. An unknown one gets a label but no quantizers."""
    weights, inputs = group["weights"], group.get("input_activations")
    label = _label(weights) + (f" with {_label(inputs)} inputs" if inputs else "")
    element, size = _element(weights), weights.get("group_size")
    size = None if size == -1 else size
    strategy = weights.get("strategy") or ("group" if size else "tensor")
    activations = _activations(inputs) if inputs else None
    # Act order by weight leaves the groups in place, and so stores nothing more.
    act_order = weights.get("actorder") in ("group", "dynamic", True) and strategy == "group"
    is_packed = packing not in _PACKINGS[INT8_BYTES if element[1] == 8 else INT4_BYTES][0]
    symmetric = weights.get("symmetric", True)
    # Other packings (dense, sparse) store other tensors.
    exotic = weights.get("dynamic") or (act_order and packing != "pack-quantized")
    if exotic or packing not in _KNOWN_PACKINGS or (inputs and not activations):
        return Scheme(f"{label}, packed as {packing}")
    if element in (("int", 4), ("int", 8)) and (symmetric or is_packed):
        kind, possible = _INTEGERS[element[1], is_packed]
        if activations in possible and strategy in ("group", "channel"):
            integers = replace(kind, block=(1, size), symmetric=symmetric, act_order=act_order)
            return Scheme(label, integers, activations)
        if activations in possible and strategy == "tensor" and kind is INT8_BYTES:
            return Scheme(label, replace(STATIC_INT8, name=kind.name), activations)
    if packing == "int-quantized" and element[0] == "int":
        return Scheme(f"{label}, packed as {packing}")
    if not symmetric:
        return Scheme(f"asymmetric {label}")
    if element == ("float", 8) and strategy == "tensor":
        return Scheme(label, FP8, activations)
    if element == ("float", 8) and strategy == "channel":
        return Scheme(label, FP8_ROWS, activations)
    if element == ("float", 8) and strategy == "block":
        down, across = map(int, weights["block_structure"])
        return Scheme(label, replace(FP8_BLOCKS, block=(down, across)), activations)
    quantizer, _ = _BY_GROUP.get((*element, size), (None, None))
    is_mxfp8 = packing == "mxfp8-quantized" or "uint8" in str(weights.get("scale_dtype"))
    if quantizer is None or (quantizer is MXFP8 and not is_mxfp8):
        return Scheme(label)
    return Scheme(label, quantizer, activations)


def _activations(inputs: Config) -> Quantizer | None:
    size = inputs.get("group_size")
    if _is_static_fp8(inputs):
        return FP8
    if _element(inputs) == ("int", 8) and inputs.get("symmetric", True):
        how = bool(inputs.get("dynamic")), inputs.get("strategy") or "tensor"
        return {(True, "token"): INT8_TOKENS, (False, "tensor"): STATIC_INT8}.get(how)
    if pair := _BY_GROUP.get((*_element(inputs), size)):
        return pair[1]
    if _element(inputs) != ("float", 8) or not inputs.get("dynamic"):
        return None
    return replace(FP8_GROUPS, block=(1, size)) if size and size > 0 else FP8_TOKENS


def _contradiction(scheme: Scheme, weights: Config, packing: str | None) -> str | None:
    if not scheme.is_known:
        return None
    packings, needed = _PACKINGS[scheme.weights.kind]
    declared = str(weights.get("scale_dtype") or needed).removeprefix("torch.")
    if packing not in packings:
        return (
            f"This group describes {scheme.weights.name} weights, but gives their format as "
            f"{packing}."
        )
    if needed and declared != needed:
        return (
            f"This group declares {declared} scales, but {scheme.weights.name} stores them as "
            f"{needed}."
        )
    return None


def _impossibility(group: Config, packing: str | None) -> str | None:
    """Describe how a config group contradicts its `format`, even in a scheme that we don't know."""
    weights, inputs = (_DEFAULTS | (group.get(k) or {}) for k in ("weights", "input_activations"))
    for key, needed in _HOLDS.get(packing, {}).items():
        if weights.get(key) != needed:
            return f"The weights' {key} is {weights.get(key)}, but {packing} needs {needed}."
    if packing in _HOLDS and weights.get("dynamic"):
        return f"The weights are declared dynamic, but {packing} needs stored scales."
    if inputs["type"] == "float" and inputs["num_bits"] not in _FLOAT_BITS:
        return (
            f"The activations are floats of {inputs['num_bits']} bits, and there is no such type."
        )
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
        # Transforms of the weights have already been applied to the stored values.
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
