"""Describe a pre-quantized source as the unquantized model that it dequantizes to.

Publishers name the same few parts (codes, scales, zero points) in many ways, so tensors are
identified by suffix, dtype and shape. Anything unrecognized is refused, because a misread weight
would be mistaken for the original.
"""

import math
import re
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
from quant_pipeline.checkpoint.integer_config import (
    GPTQ,
    INTEGER_METHODS,
    INTEGER_PARTS,
    IntegerConfig,
    IntegerWeights,
)
from quant_pipeline.errors import Refusal

METHODS = ("fp8", "mxfp4", "compressed-tensors", "modelopt", *INTEGER_METHODS)
CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
MODELOPT_CONFIG = "hf_quant_config.json"
GIVE_ORIGINAL = (
    "Use the original unquantized model, or inspect this one with `quant-pipeline check`."
)

# For each part of a quantized weight, the suffixes that may follow the weight's name.
SUFFIXES = {
    "codes": ("_packed", "_blocks", ""),
    "scales": ("_scale_inv", "_scale", "_scales", "_weight_scale"),
    "multiplier": ("_scale_2", "_weight_scale_2"),
    "divisor": ("_global_scale",),
    "zeros": ("_zero_point",),
    "groups": ("_g_idx",),
}
# Parts that are named after the linear layer instead of its weight. DeepSeek-V4 uses `scale`.
LAYER_SUFFIXES = {"scales": "scale", "smoothing": "pre_quant_scale"}
# These tensors describe the source's activation quantization, KV cache or packing. They are
# dropped, because an export writes its own.
DROPPED = (
    *("input_scale", "input_global_scale", "input_zero_point", "activation_scale"),
    *(".weight_shape", ".q_scale", ".k_scale", ".v_scale", ".kv_scale"),
)

Packing = Literal["none", "fp4", "int4", "int8", "int4 by rows"]


@dataclass(frozen=True)
class EncodedInfo(TensorInfo):
    """A pre-quantized weight. Its dtype, shape and byte length are those after dequantization."""

    parts: dict[str, TensorInfo]
    packing: Packing
    # The block sizes in the config. Shapes alone don't give them, as the last block may be partial.
    block_sizes: frozenset[int]
    # gpt-oss packs its experts as [outputs, inputs], but dequantizes them to [inputs, outputs].
    transposed: bool = False
    # Set for GPTQ's and AWQ's layouts.
    integers: IntegerWeights | None = None


def without_quantization(config: Config) -> dict[str, Any]:
    plain = {key: value for key, value in config.items() if key not in CONFIG_KEYS or not value}
    if text_config(config) is not config:
        plain["text_config"] = without_quantization(text_config(config))
    return plain


def quantization_method(config: Config, files: Collection[str]) -> str | None:
    """Return the model's normalized `quant_method`, or None if it is not quantized."""
    declared = _declared(config)
    method = str(declared.get("quant_method") or "") if isinstance(declared, dict) else ""
    if method.startswith("modelopt") or (not method and MODELOPT_CONFIG in files):
        return "modelopt"
    return method.lower().replace("_", "-") or ("an unnamed method" if declared else None)


def refuse_undecodable(model: str, config: Config, files: Collection[str]) -> None:
    """Refuse a pre-quantized source whose method, transforms or sparsity we can't undo."""
    method = quantization_method(config, files)
    if method and method not in METHODS:
        cause = (
            f"{model} is already quantized by {method}. Only {', '.join(METHODS)} can be "
            "dequantized."
        )
        raise Refusal(cause, GIVE_ORIGINAL)
    declared = _declared(config) if method else None
    declared = declared if isinstance(declared, dict) else {}
    # The hub's summary of a config may name only the method.
    has_bits = method in INTEGER_METHODS and "bits" in declared
    for weights in _integer_config(declared).all_weights() if has_bits else ():
        if weights.unreadable:
            cause = f"{model} is already quantized by {method}, with {weights.unreadable}."
            raise Refusal(f"{cause} That can't be dequantized.", GIVE_ORIGINAL)
    unsupported = {
        "transform_config": any((declared.get("transform_config") or {}).values()),
        "sparsity_config": (declared.get("sparsity_config") or {}).get("format", "dense")
        != "dense",
    }
    for key in filter(unsupported.get, unsupported):
        cause = f"{model} is already quantized, with a {key}, which is not supported in a source."
        raise Refusal(cause, GIVE_ORIGINAL)


def prequantized_method(folder: Path) -> str | None:
    """Return the quantization method of a pre-quantized source, or None for any other."""
    files = [MODELOPT_CONFIG] if (folder / MODELOPT_CONFIG).is_file() else []
    return quantization_method(read_config(folder), files)


def _declared_values(config: Any, *keys: str) -> Iterator[int]:
    """Yield the positive integers under `keys`, at any depth, skipping activation settings."""
    for key, value in config.items() if isinstance(config, dict) else ():
        numbers = value if isinstance(value, list) else [value]
        if key in keys:
            yield from (number for number in numbers if type(number) is int and number > 0)
        if key != "input_activations":
            yield from _declared_values(value, *keys)


def prequantized_groups(config: Config) -> set[int]:
    """Return the weight group sizes that a pre-quantized source declares."""
    return {*_declared_values(_declared(config), "group_size")}


def plain_names(folder: Path) -> list[str] | None:
    """Return `tensor_names` as they would be after dequantization."""
    names = tensor_names(folder)
    return [*_parts(names)] if names and prequantized_method(folder) else names


def plain_shapes(folder: Path) -> dict[str, tuple[int, ...] | None] | None:
    """Return `tensor_shapes` as after dequantization, with None for each quantized weight."""
    shapes = tensor_shapes(folder)
    if not (shapes and prequantized_method(folder)):
        return shapes
    return {
        name: None if "scales" in parts else shapes[name] for name, parts in _parts(shapes).items()
    }


def encoded_names(folder: Path) -> set[str] | None:
    """Return the `plain_names` that are stored quantized, or None if there is only a config."""
    names = tensor_names(folder)
    return {name for name, parts in _parts(names).items() if "scales" in parts} if names else None


def plain_headers(folder: Path) -> dict[str, TensorInfo]:
    """Return `read_headers` as they would be after dequantization."""
    headers, config = read_headers(folder), read_config(folder)
    if not (method := prequantized_method(folder)):
        return headers
    file = folder / MODELOPT_CONFIG
    declared = {"inline": _declared(config), "file": read_object(file) if file.is_file() else {}}
    sizes = _declared_values(declared, "weight_block_size", "block_structure", "group_size")
    blocks, bits = frozenset(sizes), _integer_bits(declared["inline"] or {})
    floats = {DTYPES[dtype][1]: dtype for dtype in ("BF16", "F16", "F32")}
    dtype = floats.get(str(declared_dtype(config)), "BF16")
    integers = _integer_config(declared["inline"]) if method in INTEGER_METHODS else None
    plain: dict[str, TensorInfo] = {}
    for name, part_names in _parts(headers).items():
        parts = {part: headers[stored] for part, stored in part_names.items()}
        codes = parts["codes"]
        is_matrix = len(codes.shape) > 1 and name.endswith(("weight", "_proj"))
        if "scales" in parts and integers:
            how = integers.weights([name.removesuffix(".weight")])
            plain[name] = _decoded_integers(name, dtype, parts, how)
        elif "scales" in parts:
            packing = _packing(name, parts, bits)
            plain[name] = _decoded(codes, dtype, parts, packing, blocks)
        elif (is_matrix and DTYPES[codes.dtype][0] == 8) or name.endswith(".qweight"):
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
    """Return one expert's slice of a tensor that stacks `count` experts.

    A tensor that isn't stacked, such as a scale that all the experts share, is returned unchanged.
    """
    if info.shape[:1] != (count,):
        return info
    size = (info.end - info.start) // count
    start = info.start + size * expert
    sliced = replace(info, shape=info.shape[1:], start=start, end=start + size)
    if isinstance(sliced, EncodedInfo):
        return replace(
            sliced, parts={k: one_expert(v, expert, count) for k, v in sliced.parts.items()}
        )
    return sliced


def _declared(config: Config) -> Any:
    parts = (config, text_config(config))
    return next((part[key] for part in parts for key in CONFIG_KEYS if part.get(key)), None)


def _integer_config(declared: Config) -> IntegerConfig:
    try:
        (config := IntegerConfig(declared)).all_weights()
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        cause = (
            f"The model is already quantized by {declared['quant_method']}, and its "
            f"quantization_config can't be read ({type(error).__name__}: {error})."
        )
        raise Refusal(cause, GIVE_ORIGINAL) from error
    return config


def _integer_bits(declared: Config) -> set[int]:
    groups = (declared.get("config_groups") or {}).values()
    weights = (group.get("weights") or {} for group in groups if isinstance(group, dict))
    return {weight.get("num_bits", 8) for weight in weights if weight.get("type", "int") == "int"}


def _parts(names: Collection[str]) -> dict[str, dict[str, str]]:
    """Map each dequantized tensor's name to the names of its stored parts, by role."""
    stored = dict.fromkeys(name for name in names if not name.endswith(DROPPED))
    found = {}
    for name in stored:
        weight = next(name.removesuffix(end) for end in SUFFIXES["codes"] if name.endswith(end))
        options = [(part, weight + end) for part, ends in SUFFIXES.items() for end in ends]
        if weight.endswith(".weight"):
            options += [
                (part, weight[: -len("weight")] + leaf) for part, leaf in LAYER_SUFFIXES.items()
            ]
        if name.endswith(".qweight"):
            module = name.removesuffix("qweight")
            weight = f"{module}weight"
            options = [(part, module + leaf) for part, leaf in INTEGER_PARTS.items()]
        parts = {part: option for part, option in reversed(options) if option in stored}
        if "scales" in parts and weight.endswith((".weight", "_proj")):
            found[weight] = parts
    used = {name for parts in found.values() for name in parts.values()}
    return found | {name: {"codes": name} for name in stored if name not in used}


def _packing(name: str, parts: dict[str, TensorInfo], bits: set[int]) -> Packing:
    """Work out from the dtypes how a weight's codes are packed, or refuse an unknown packing."""
    codes, has_float_scales = parts["codes"].dtype, DTYPES[parts["scales"].dtype][0] > 8
    if parts["scales"].dtype == "F8_E4M3" and not {"multiplier", "divisor"} & parts.keys():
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
    raise Refusal(f"{name} {fault}, which is not supported in a source.", GIVE_ORIGINAL)


def _decoded_integers(
    name: str, dtype: str, parts: dict[str, TensorInfo], how: IntegerWeights | None
) -> EncodedInfo:
    """Describe a weight in GPTQ's or AWQ's layout, or refuse one that contradicts its config."""
    codes = parts["codes"]
    if how and len(codes.shape) == 2 and codes.dtype == "I32":
        (columns, rows), per_word = codes.shape, 32 // how.bits
        columns, rows = (
            (columns * per_word, rows) if how.layout == GPTQ else (columns, rows * per_word)
        )
        groups = math.ceil(columns / (how.group_size or columns))
        implied: dict[str, tuple[int, ...]] = {
            "scales": (groups, rows),
            "zeros": (groups, math.ceil(rows / per_word)),
        }
        implied |= {"groups": (columns,)} if how.act_order or "groups" in parts else {}
        if all(part in parts and parts[part].shape == implied[part] for part in implied):
            length = rows * columns * DTYPES[dtype][0] // 8
            packing: Packing = "int4" if how.bits == 4 else "int8"
            where = codes.file, dtype, (rows, columns), 0, length
            return EncodedInfo(*where, parts, packing, frozenset(), integers=how)
    cause = f"The tensors of {name} are not those that the quantization_config describes."
    raise Refusal(cause, GIVE_ORIGINAL)


def _decoded(
    codes: TensorInfo,
    dtype: str,
    parts: dict[str, TensorInfo],
    packing: Packing,
    block_sizes: frozenset[int],
) -> EncodedInfo:
    """Describe the tensor that `codes` dequantize to."""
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
