"""Write ModelOpt's layout, which TensorRT-LLM reads. Importing ModelOpt takes several seconds."""

from pathlib import Path
from typing import Any

import modelopt
import torch
from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
from modelopt.torch.export.quant_utils import process_layer_quant_config, to_quantized_weight
from torch import Tensor

from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.engines.trtllm import needs_pre_quant_scale
from quant_pipeline.export.contents import Contents
from quant_pipeline.export.scales import stored_block_scales
from quant_pipeline.export.small_files import write_json
from quant_pipeline.formats.rounding import global_scale
from quant_pipeline.formats.scheme import FP8, FP8_BLOCKS, FP8_ROWS, INT4, MXFP8, W4A8_AWQ
from quant_pipeline.formats.weights import QuantizedWeight


def default_dtype(contents: Contents) -> torch.dtype:
    """Return a 16-bit dtype, which the servers' kernels need. Those for mxfp8 need bfloat16."""
    is_forced = contents.needs_bfloat16 or any(
        format.weights is MXFP8 for format in contents.schemes
    )
    keeps_float16 = contents.inventory.dtype == torch.float16 and not is_forced
    return torch.float16 if keeps_float16 else torch.bfloat16


def stack_tensors(contents: Contents, stack: QuantizedWeight) -> dict[str, Tensor]:
    tensors = {"weight": _packed(stack)}
    if stack.block_scales is not None:
        tensors["weight_scale"] = _weight_scale(stack, default_dtype(contents))
    return tensors


def linear_tensors(
    contents: Contents, name: str, weight: QuantizedWeight, fused: list[QuantizedWeight]
) -> dict[str, Tensor]:
    tensors = {}
    if weight.tensor_scale is not None:
        key = "weight_scale" if weight.block_scales is None else "weight_scale_2"
        tensors[key] = weight.tensor_scale.reshape(())
    if weight.format.in_modelopt is W4A8_AWQ:
        # The kernel divides the weights by this scale to fit them in FP8, and rescales the output.
        scales = (member.scale_values() for member in fused)
        largest = torch.stack([member.max() for member in scales if member is not None]).max()
        tensors["weight_scale_2"] = global_scale(-INT4.lowest * largest, FP8)
    if weight.input_scale is not None:
        tensors["input_scale"] = weight.input_scale.reshape(())
    # Any AWQ scales are already folded into the previous module, so this scale is all ones.
    if needs_pre_quant_scale(name, weight.format):
        columns = weight.shape[1]
        tensors["pre_quant_scale"] = torch.ones(columns, dtype=default_dtype(contents))
    return tensors


def _weight_scale(stack: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    scales, quantizer = stored_block_scales(stack, dtype), stack.format.weights
    if quantizer is FP8_ROWS:
        return scales.float()[..., 0]
    return scales.float()[..., None, :, None] if quantizer is FP8_BLOCKS else scales


def _packed(stack: QuantizedWeight) -> Tensor:
    """Pack the codes with ModelOpt's quantizing packers, which only pack when all scales are 1."""
    quantizer = stack.format.weights
    if quantizer.element.bits == 8:
        return stack.codes
    assert stack.block_scales is not None
    ones = torch.ones(stack.block_scales.shape, device=stack.codes.device).flatten(0, 1)
    # ModelOpt's MXFP4 packer would choose its own scales. Its NVFP4 packer gives the same nibbles.
    packer = "int4_awq" if quantizer.is_integer else "nvfp4"
    rows, group = stack.code_values().flatten(0, 1), quantizer.block[1]
    packed = to_quantized_weight(rows, ones, packer, ones.new_ones(()), group)
    return packed.unflatten(0, (len(stack.codes), -1))


def cache_tensors(key: Tensor, value: Tensor) -> dict[str, Tensor]:
    return {"k_proj.k_scale": key.reshape(()), "v_proj.v_scale": value.reshape(())}


def write_config(contents: Contents, folder: Path) -> None:
    """TensorRT-LLM prefers hf_quant_config.json and vLLM config.json, so write both."""
    layers: dict[str, Any] = {}
    head = {contents.inventory.head.name: contents.head} if contents.head else {}
    mtp = {alias: contents.mtp[name] for name in contents.mtp for alias in contents.mtp_names(name)}
    for linear, format in (contents.formats | head | mtp).items():
        for name in contents.names_of(linear):
            layers[f"{name}.quantization"] = format.modelopt
            layers[f"{name}.awq_block_size"] = format.weights.block[1] or 0
    quantization = process_layer_quant_config(layers) | {
        "kv_cache_quant_algo": "FP8" if contents.spec.kv_cache else None,
        "exclude_modules": _exclusions(contents),
    }
    producer = {"name": "modelopt", "version": modelopt.__version__}
    legacy = {"producer": producer, "quantization": quantization}
    write_json(folder / "hf_quant_config.json", legacy)
    current = {"quantization_config": convert_hf_quant_config_format(legacy)}
    write_json(folder / "config.json", read_config(folder) | current)


def _exclusions(contents: Contents) -> list[str]:
    """List the excluded modules. Those in the decoder get full names, as engines' globs differ."""
    found = (e.contract.matcher(contents.layout, contents.schemes) for e in contents.engines)
    matchers = [matcher for matcher in found if matcher]
    listed = []
    for module in (*contents.outer_modules, *contents.mtp_layers):
        listed.append(module if module == "lm_head" else f"{module}*")
        # Some engines match no globs.
        if not all(matches(f"{module}.child", listed[-1:]) for matches in matchers):
            listed.append(module)
    unquantized = (*contents.unquantized, *contents.unquantized_in_mtp)
    for name in (name for linear in unquantized for name in contents.names_of(linear)):
        # Some engines apply certain names to every layer, unless they are written as globs.
        elsewhere = f"elsewhere.{name.rpartition('.')[2]}"
        listed.append(f"{name}*" if any(m(elsewhere, [name]) for m in matchers) else name)
    # TensorRT-LLM holds the weights of Mamba's convolution in a linear layer.
    if any(".conv1d." in name for name in contents.inventory.parameters):
        listed.append("*.conv1d")
    return list(dict.fromkeys(listed))
