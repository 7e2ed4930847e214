"""A source that is quantized already, described as the unquantized model that it decodes to.

Makers name the same few parts in many ways, so tensors go by their suffixes, dtypes and shapes.
Whatever is not understood is refused, since a misread weight would pass for the original.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from quant_pipeline.checkpoint.config import Config, declared_dtype, text_config
from quant_pipeline.checkpoint.files import (
    DTYPES,
    TensorInfo,
    read_config,
    read_headers,
    read_object,
    tensor_names,
    tensor_shapes,
)
from quant_pipeline.errors import Refusal

METHODS = ("fp8", "mxfp4", "compressed-tensors", "modelopt")
CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
MODELOPT_CONFIG = "hf_quant_config.json"
GIVE_ORIGINAL = "Give the model that it was made from, or inspect it with `quant-pipeline check`."

# What follows a weight's name, for each of its parts.
SUFFIXES = {
    "codes": ("_packed", "_blocks", ""),
    "scales": ("_scale_inv", "_scale", "_scales", "_weight_scale"),
    "multiplier": ("_scale_2", "_weight_scale_2"),
    "divisor": ("_global_scale",),
    "zeros": ("_zero_point",),
    "groups": ("_g_idx",),
}
# Parts that hang on a linear layer instead. DeepSeek-V4 has the first.
BESIDE = {"scales": "scale", "smoothing": "pre_quant_scale"}
# These describe the source's inputs, cache or packing, and an export has its own.
DROPPED = (
    *("input_scale", "input_global_scale", "input_zero_point", "activation_scale"),
    *(".weight_shape", ".q_scale", ".k_scale", ".v_scale", ".kv_scale"),
)

Packing = Literal["none", "fp4", "int4", "int8", "int4 by rows"]


@dataclass(frozen=True)
class EncodedInfo(TensorInfo):
    """Its dtype, shape and length are those of the decoded tensor."""

    parts: dict[str, TensorInfo]
    packing: Packing
    # The block sizes that the config names. A last block may be partial, so shapes don't tell.
    block_sizes: frozenset[int]
    # gpt-oss packs its experts as [outputs, inputs], and decodes them to the reverse.
    transposed: bool = False


def without_quantization(config: Config) -> dict[str, Any]:
    plain = {key: value for key, value in config.items() if key not in CONFIG_KEYS or not value}
    if text_config(config) is not config:
        plain["text_config"] = without_quantization(text_config(config))
    return plain


def quantization_method(config: Config, files: Collection[str]) -> str | None:
    """None for a model that is not quantized."""
    declared = _declared(config)
    method = str(declared.get("quant_method") or "") if isinstance(declared, dict) else ""
    if method.startswith("modelopt") or (not method and MODELOPT_CONFIG in files):
        return "modelopt"
    return method.lower().replace("_", "-") or ("an unnamed method" if declared else None)


def refuse_undecodable(model: str, config: Config, files: Collection[str]) -> None:
    method = quantization_method(config, files)
    if method and method not in METHODS:
        cause = f"{model} is already quantized by {method}. Only {', '.join(METHODS)} are decoded."
        raise Refusal(cause, GIVE_ORIGINAL)
    declared = _declared(config) if method else None
    declared = declared if isinstance(declared, dict) else {}
    unread = {
        "transform_config": any((declared.get("transform_config") or {}).values()),
        "sparsity_config": (declared.get("sparsity_config") or {}).get("format", "dense")
        != "dense",
    }
    for key in filter(unread.get, unread):
        cause = f"{model} is already quantized, with a {key}, which is not decoded."
        raise Refusal(cause, GIVE_ORIGINAL)


def released_as(folder: Path) -> str | None:
    """The method by which the source is quantized already, if it is."""
    files = [MODELOPT_CONFIG] if (folder / MODELOPT_CONFIG).is_file() else []
    return quantization_method(read_config(folder), files)


def _declared_values(config: Any, *keys: str) -> Iterator[int]:
    """The positive numbers that a quantization config has under these keys, at any depth."""
    for key, value in config.items() if isinstance(config, dict) else ():
        numbers = value if isinstance(value, list) else [value]
        if key in keys:
            yield from (one for one in numbers if type(one) is int and one > 0)
        if key != "input_activations":
            yield from _declared_values(value, *keys)


def released_groups(config: Config) -> set[int]:
    return {*_declared_values(_declared(config), "group_size")}


def plain_names(folder: Path) -> list[str] | None:
    """Like `tensor_names`, once decoded."""
    names = tensor_names(folder)
    return [*_parts(names)] if names and released_as(folder) else names


def plain_shapes(folder: Path) -> dict[str, tuple[int, ...] | None] | None:
    """Like `tensor_shapes`, once decoded. Packed codes give no shape."""
    shapes = tensor_shapes(folder)
    if not (shapes and released_as(folder)):
        return shapes
    return {name: None if "scales" in own else shapes[name] for name, own in _parts(shapes).items()}


def encoded_names(folder: Path) -> set[str] | None:
    """Those of `plain_names` that are stored quantized. None where only a config is there."""
    names = tensor_names(folder)
    return {name for name, own in _parts(names).items() if "scales" in own} if names else None


def plain_headers(folder: Path) -> dict[str, TensorInfo]:
    """Like `read_headers`, once decoded."""
    headers, config = read_headers(folder), read_config(folder)
    if not (method := released_as(folder)):
        return headers
    file = folder / MODELOPT_CONFIG
    declared = {"inline": _declared(config), "file": read_object(file) if file.is_file() else {}}
    sizes = _declared_values(declared, "weight_block_size", "block_structure", "group_size")
    blocks, bits = frozenset(sizes), _integer_bits(declared["inline"] or {})
    floats = {DTYPES[dtype][1]: dtype for dtype in ("BF16", "F16", "F32")}
    dtype = floats.get(str(declared_dtype(config)), "BF16")
    plain: dict[str, TensorInfo] = {}
    for name, own in _parts(headers).items():
        parts = {part: headers[stored] for part, stored in own.items()}
        codes = parts["codes"]
        is_matrix = len(codes.shape) > 1 and name.endswith(("weight", "_proj"))
        if "scales" in parts:
            packing = _packing(name, parts, bits)
            plain[name] = _decoded(codes, dtype, parts, packing, blocks)
        elif is_matrix and DTYPES[codes.dtype][0] == 8:
            raise Refusal(f"{name} is {codes.dtype}, and the files hold no scale.", GIVE_ORIGINAL)
        else:
            plain[name] = codes
    if not any(isinstance(info, EncodedInfo) for info in plain.values()):
        raise Refusal(
            f"{folder} says that it is quantized by {method}, but no tensor has a scale.",
            f"If its quantization_config or {MODELOPT_CONFIG} is left over, remove it.",
        )
    return plain


def one_expert(info: TensorInfo, expert: int, count: int) -> TensorInfo:
    """Of a tensor that stacks `count` of them. A scale that they share stays whole."""
    if info.shape[:1] != (count,):
        return info
    size = (info.end - info.start) // count
    start = info.start + size * expert
    own = replace(info, shape=info.shape[1:], start=start, end=start + size)
    if isinstance(own, EncodedInfo):
        return replace(own, parts={k: one_expert(v, expert, count) for k, v in own.parts.items()})
    return own


def _declared(config: Config) -> Any:
    parts = (config, text_config(config))
    return next((part[key] for part in parts for key in CONFIG_KEYS if part.get(key)), None)


def _integer_bits(declared: Config) -> set[int]:
    groups = (declared.get("config_groups") or {}).values()
    weights = (group.get("weights") or {} for group in groups if isinstance(group, dict))
    return {one.get("num_bits", 8) for one in weights if one.get("type", "int") == "int"}


def _parts(names: Collection[str]) -> dict[str, dict[str, str]]:
    """For each decoded tensor, the stored ones that it is made of."""
    stored = dict.fromkeys(name for name in names if not name.endswith(DROPPED))
    found = {}
    for name in stored:
        weight = next(name.removesuffix(end) for end in SUFFIXES["codes"] if name.endswith(end))
        options = [(part, weight + end) for part, ends in SUFFIXES.items() for end in ends]
        if weight.endswith(".weight"):
            options += [(part, weight[: -len("weight")] + leaf) for part, leaf in BESIDE.items()]
        parts = {part: option for part, option in reversed(options) if option in stored}
        if "scales" in parts and weight.endswith((".weight", "_proj")):
            found[weight] = parts
    used = {name for parts in found.values() for name in parts.values()}
    return found | {name: {"codes": name} for name in stored if name not in used}


def _packing(name: str, parts: dict[str, TensorInfo], bits: set[int]) -> Packing:
    codes, has_float_scales = parts["codes"].dtype, DTYPES[parts["scales"].dtype][0] > 8
    if "groups" in parts:
        fault = "has its columns in shuffled groups"
    elif parts["scales"].dtype == "F8_E4M3" and not {"multiplier", "divisor"} & parts.keys():
        fault = "has no global scale"
    elif codes in ("F8_E4M3", "F8_E5M2") or (codes == "I8" and has_float_scales):
        return "none"
    elif codes in ("U8", "I8"):
        return "int4 by rows" if has_float_scales else "fp4"
    elif codes == "I32" and bits in ({4}, {8}):
        return "int4" if bits == {4} else "int8"
    elif codes == "I32":
        fault = f"is packed in one of {sorted(bits)} bits"
    else:
        fault = f"has a scale, but is stored as {codes}"
    raise Refusal(f"{name} {fault}, which is not decoded.", GIVE_ORIGINAL)


def _decoded(
    codes: TensorInfo,
    dtype: str,
    parts: dict[str, TensorInfo],
    packing: Packing,
    block_sizes: frozenset[int],
) -> EncodedInfo:
    transposed = len(codes.shape) == 4  # [expert, output, block, byte]
    *stack, rows, columns = codes.shape if len(codes.shape) > 1 else (1, *codes.shape)
    if transposed:
        stack, rows, columns = stack[:1], 2 * rows * columns, stack[1]
    elif packing == "int4 by rows":
        rows *= 2
    else:
        columns *= {"none": 1, "fp4": 2, "int4": 8, "int8": 4}[packing]
    shape = (*stack, rows, columns)
    length = math.prod(shape) * DTYPES[dtype][0] // 8
    return EncodedInfo(codes.file, dtype, shape, 0, length, parts, packing, block_sizes, transposed)
