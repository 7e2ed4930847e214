"""ModelOpt's layout, which TensorRT-LLM reads. Importing ModelOpt takes seconds."""

from pathlib import Path
from typing import Any

import modelopt
import torch
from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
from modelopt.torch.export.quant_utils import process_layer_quant_config, to_quantized_weight
from torch import Tensor

from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.checkpoint.names import experts_name, fused_name
from quant_pipeline.engines.serving import engine_aliases
from quant_pipeline.export.contents import Contents
from quant_pipeline.export.scales import stored_block_scales
from quant_pipeline.export.small_files import write_json
from quant_pipeline.formats.scheme import MXFP8
from quant_pipeline.formats.weights import QuantizedWeight


def default_dtype(contents: Contents) -> torch.dtype:
    """The servers' kernels work in half precision, and those for mxfp8 in bfloat16 alone."""
    has_mxfp8 = any(format.weights is MXFP8 for format in contents.formats.values())
    keeps_float16 = contents.inventory.dtype == torch.float16 and not has_mxfp8
    return torch.float16 if keeps_float16 else torch.bfloat16


def linear_tensors(contents: Contents, name: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    tensors = {"weight": _packed(weight)}
    if weight.block_scales is not None:
        tensors["weight_scale"] = stored_block_scales(weight, contents.inventory.dtype)
    if weight.tensor_scale is not None:
        key = "weight_scale" if weight.block_scales is None else "weight_scale_2"
        tensors[key] = weight.tensor_scale.reshape(())
    if weight.input_scale is not None:
        tensors["input_scale"] = weight.input_scale.reshape(())
    # The AWQ scales are folded away, but TensorRT-LLM demands one on every unfused linear.
    if weight.format.weights.awq and fused_name(name) is None:
        columns = weight.codes.shape[1]
        tensors["pre_quant_scale"] = torch.ones(columns, dtype=default_dtype(contents))
    return tensors


def _packed(weight: QuantizedWeight) -> Tensor:
    """ModelOpt's packers divide by a scale and round. Given codes and ones, they only pack."""
    quantizer = weight.format.weights
    if quantizer.element.bits == 8:
        return weight.codes
    assert weight.block_scales is not None
    ones = torch.ones_like(weight.block_scales)
    # Its MXFP4 packer would choose scales of its own, and the NVFP4 one gives the same nibbles.
    packer = "int4_awq" if quantizer.is_integer else "nvfp4"
    group = quantizer.block[1]
    return to_quantized_weight(weight.codes.float(), ones, packer, ones.new_ones(()), group)


def cache_tensors(key: Tensor, value: Tensor) -> dict[str, Tensor]:
    return {"k_proj.k_scale": key.reshape(()), "v_proj.v_scale": value.reshape(())}


def write_config(contents: Contents, folder: Path) -> None:
    """TensorRT-LLM prefers hf_quant_config.json and vLLM config.json, so write both."""
    layers: dict[str, Any] = {}
    for linear, format in contents.formats.items():
        for name in _names(contents, linear):
            layers[f"{name}.quantization"] = format.modelopt
            layers[f"{name}.awq_block_size"] = format.weights.block[1] or 0
    quantization = process_layer_quant_config(layers) | {
        "kv_cache_quant_algo": "FP8" if contents.recipe.kv_cache else None,
        "exclude_modules": _exclusions(contents),
    }
    producer = {"name": "modelopt", "version": modelopt.__version__}
    legacy = {"producer": producer, "quantization": quantization}
    write_json(folder / "hf_quant_config.json", legacy)
    current = {"quantization_config": convert_hf_quant_config_format(legacy)}
    write_json(folder / "config.json", read_config(folder) | current)


def _exclusions(contents: Contents) -> list[str]:
    """Whole names within the decoder: engines agree on what those match, and on little else."""
    towers = [f"{tower}*" if tower != "lm_head" else tower for tower in contents.towers]
    names = [name for linear in contents.unquantized for name in _names(contents, linear)]
    # Engines hold a layer's experts as one module, and ask about it by that module's name.
    return list(dict.fromkeys([*towers, *filter(None, map(experts_name, names)), *names]))


def _names(contents: Contents, linear: str) -> list[str]:
    """Some engines look a linear up under a name of their own."""
    aliases = (engine_aliases(engine, contents.config, linear) for engine in contents.engines)
    return [linear, *(alias for own in aliases for alias in own)]
