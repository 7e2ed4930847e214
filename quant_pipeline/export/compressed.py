"""Write the compressed-tensors layout, which transformers, vLLM and SGLang read."""

from functools import cache
from pathlib import Path

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.config import CompressionFormat
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    QuantizationStatus,
    preset_name_to_scheme,
)
from compressed_tensors.transform import TransformArgs, TransformConfig, TransformScheme
from compressed_tensors.transform.utils.hadamard import deterministic_hadamard_matrix
from torch import Tensor

from quant_pipeline.checkpoint.names import experts_name
from quant_pipeline.export.contents import Contents
from quant_pipeline.export.patterns import (
    head_pattern,
    layer_patterns,
    module_pattern,
    mtp_patterns,
)
from quant_pipeline.export.scales import stored_block_scales
from quant_pipeline.formats import Format
from quant_pipeline.formats.packing import code_values, pack_codes
from quant_pipeline.formats.scheme import (
    E2M1,
    FP8,
    FP8_BLOCKS,
    FP8_ROWS,
    INT4_AWQ,
    MXFP4,
    MXFP8,
    NVFP4,
)
from quant_pipeline.formats.weights import QuantizedWeight

ROTATION = "v"
PACKINGS = dict.fromkeys((FP8, FP8_ROWS, FP8_BLOCKS), "float-quantized") | {
    NVFP4: "nvfp4-pack-quantized",
    INT4_AWQ: "pack-quantized",
    MXFP4: "mxfp4-pack-quantized",
    MXFP8: "mxfp8-quantized",
}


def default_dtype(contents: Contents) -> torch.dtype:
    # The loader dequantizes blocks with 8-bit scales to bfloat16, whatever the model's dtype. A
    # model in any other dtype then fails at its first forward pass (auto-round#1657).
    scales = {format.weights.scale_type for format in contents.schemes}
    is_forced = scales & {"e4m3", "e8m0"} or contents.needs_bfloat16
    return torch.bfloat16 if is_forced else contents.inventory.dtype


def stack_tensors(contents: Contents, stack: QuantizedWeight) -> dict[str, Tensor]:
    tensors = _packed(stack)
    if stack.block_scales is not None:
        tensors["weight_scale"] = stored_block_scales(stack, default_dtype(contents))
    return tensors


def linear_tensors(
    contents: Contents, name: str, weight: QuantizedWeight, fused: list[QuantizedWeight]
) -> dict[str, Tensor]:
    is_integer = weight.format.weights.is_integer
    tensors = {"weight_shape": torch.tensor(weight.shape)} if is_integer else {}
    input_scale = weight.input_scale if weight.format.has_input_scale else None
    for subject, quantizer, scale in (
        ("weight", weight.format.weights, weight.tensor_scale),
        ("input", weight.format.inputs, input_scale),
    ):
        if quantizer is None or scale is None:
            continue
        if quantizer.scale_type is None:
            tensors[f"{subject}_scale"] = scale.reshape(1)
        else:
            tensors[f"{subject}_global_scale"] = scale.reciprocal().reshape(1)
    # vLLM computes the rotation itself, but still demands the matrix when it tracks loaded weights.
    size = contents.spec.rotate if name in contents.formats else None
    if size and any(engine.name == "vllm" for engine in contents.engines):
        tensors[f"{ROTATION}_input.weight"] = deterministic_hadamard_matrix(size, torch.bfloat16)
    return tensors


def _packed(stack: QuantizedWeight) -> dict[str, Tensor]:
    if stack.format.weights.element.bits == 8:
        return {"weight": stack.codes}
    if stack.format.weights.is_integer:
        words = pack_to_int32(stack.code_values().flatten(0, 1).to(torch.int8), num_bits=4)
        return {"weight_packed": words.unflatten(0, stack.shape[:2])}
    pairs = pack_codes(stack.codes, E2M1)
    packed = _packed_pairs(pairs.device).index_select(0, pairs.flatten().int())
    return {"weight_packed": packed.view(pairs.shape)}


@cache
def _packed_pairs(device: torch.device) -> Tensor:
    """Return a table of the library's packed byte for every pair of FP4 codes.

    A lookup in this table is 30 times faster than the library's packer.
    """
    every = code_values(torch.arange(256, dtype=torch.uint8)[:, None], E2M1)
    return pack_fp4_to_uint8(every.to(torch.bfloat16)).flatten().to(device)


def cache_tensors(key: Tensor, value: Tensor) -> dict[str, Tensor]:
    return {"k_scale": key.reshape(1), "v_scale": value.reshape(1)}


def write_config(contents: Contents, folder: Path) -> None:
    """Add `quantization_config` to the folder's config.json."""
    schemes = _schemes(contents)
    cache_scheme = QuantizationArgs(num_bits=8, type="float", strategy="tensor", dynamic=False)
    quantization = QuantizationConfig(
        config_groups={f"group_{i}": scheme for i, scheme in enumerate(schemes)},
        format=_top_level_format(contents, schemes),
        ignore=[
            *map(module_pattern, contents.outer_modules),
            *layer_patterns(contents, contents.unquantized),
            *mtp_patterns(contents, contents.unquantized_in_mtp),
        ],
        kv_cache_scheme=cache_scheme if contents.spec.kv_cache else None,
        quantization_status=QuantizationStatus.COMPRESSED,
    )
    ModelCompressor(quantization, _rotation(contents)).update_config(str(folder))


def _top_level_format(contents: Contents, schemes: list[QuantizationScheme]) -> str | None:
    # Loaders prefer each group's own format. Only for integer experts, SGLang reads this one.
    if any(engine.name == "sglang" for engine in contents.engines) and any(
        format.weights.is_integer and experts_name(name)
        for name, format in (contents.formats | contents.mtp).items()
    ):
        return PACKINGS[INT4_AWQ]
    return schemes[0].format if len(schemes) == 1 else CompressionFormat.mixed_precision.value


def _schemes(contents: Contents) -> list[QuantizationScheme]:
    # transformers dequantizes experts with the first config group whose targets contain "experts",
    # which also matches `shared_experts`. So the routed experts' format goes first.
    linears = sorted(contents.linears(), key=lambda linear: linear.expert is None)
    formats = list(dict.fromkeys(contents.formats[linear.name] for linear in linears))
    targets = {
        format: layer_patterns(contents, (linear.name for linear in contents.linears(format)))
        for format in formats
    }
    for format in dict.fromkeys(contents.mtp.values()):
        names = (name for name in contents.mtp if contents.mtp[name] == format)
        aliases = [alias for name in names for alias in contents.mtp_names(name)]
        targets.setdefault(format, []).extend(mtp_patterns(contents, aliases))
    if contents.head:
        # The head is a Linear in transformers but not in a server, so all targets are given by
        # name.
        targets.setdefault(contents.head, []).append(head_pattern(contents))
    elif len(targets) == 1:
        targets[formats[0]] = ["Linear"]
    if any(engine.contract.block_size_from_linear for engine in contents.engines):
        # Loaders match a layer's name before its class, so this target changes no layer's scheme.
        for format in (format for format in targets if format.weights is FP8_BLOCKS):
            targets[format] = [*dict.fromkeys([*targets[format], "Linear"])]
    return [_scheme(format, patterns) for format, patterns in targets.items()]


def _scheme(format: Format, targets: list[str]) -> QuantizationScheme:
    scheme = preset_name_to_scheme(format.preset, targets)
    scheme.format = PACKINGS[format.weights.kind]
    if format.weights.is_integer:
        scheme.weights.group_size = format.weights.block[1]
    return scheme


def _rotation(contents: Contents) -> TransformConfig | None:
    if contents.spec.rotate is None:
        return None
    targets = layer_patterns(contents, contents.formats)
    steps = [
        TransformArgs(targets=targets, location="input"),
        TransformArgs(targets=targets, location="weight_input", inverse=True),
    ]
    scheme = TransformScheme(type="hadamard", head_dim=contents.spec.rotate, apply=steps)
    return TransformConfig(config_groups={ROTATION: scheme})
