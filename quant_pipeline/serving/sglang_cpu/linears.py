"""Linear kernels, which dequantize the parameters from SGLang's loader once, after loading.

SGLang's `process_weights_after_loading` merges a fused layer's scales first, and checks its shape.
Only Marlin's repacking is left out of it.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers import logits_processor
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization import modelopt_quant, unquant
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from sglang.srt.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_wNa16 as wna16,
)
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

from quant_pipeline.serving.sglang_cpu import arithmetic
from quant_pipeline.serving.sglang_cpu.arithmetic import fp8_rounding
from quant_pipeline.serving.torch_kernels import (
    NotEmulatedError,
    Rounding,
    multiply,
    scaled,
    to_fp8,
)

Decoded = tuple[Tensor, Rounding | None]
UNQUANTIZED = (unquant.UnquantizedLinearMethod, unquant.UnquantizedEmbeddingMethod)


def fp8(method: Any, layer: Any) -> Decoded:
    method.process_weights_after_loading(layer)
    if getattr(method, "use_mxfp8", False):
        return arithmetic.decode_mx(layer.weight, layer.weight_scale_inv), arithmetic.round_mxfp8
    if block := getattr(method, "weight_block_size", None):
        scales = layer.weight_scale if hasattr(layer, "weight_scale") else layer.weight_scale_inv
        return scaled(layer.weight, scales, block), fp8_rounding(group=block[1])
    return scaled(layer.weight.T, layer.weight_scale), fp8_rounding(layer.input_scale)


def fp8_weight_only(method: Any, layer: Any) -> Decoded:
    method.process_weights_after_loading(layer)
    return scaled(layer.weight.T, layer.weight_scale), None


def nvfp4(method: Any, layer: Any) -> Decoded:
    method.process_weights_after_loading(layer)
    return _nvfp4(layer, layer.weight_packed, layer.weight_scale, layer.input_global_scale)


def modelopt_nvfp4(method: Any, layer: Any) -> Decoded:
    if method.quant_config.is_awq:
        raise NotEmulatedError("NVFP4 with a pre_quant_scale")
    rows, columns = layer.weight.shape
    method.process_weights_after_loading(layer)
    unpadded = layer.weight[:rows, :columns]
    return _nvfp4(layer, unpadded, layer.weight_scale_interleaved, layer.input_scale_inv)


def _nvfp4(layer: Any, packed: Tensor, swizzled: Tensor, inverse_input_scale: Tensor) -> Decoded:
    """The kernel's `alpha` is the product of the weights' and the activations' global scales."""
    scales = arithmetic.unswizzle(swizzled), layer.alpha * inverse_input_scale
    return arithmetic.decode_nvfp4(packed, *scales), arithmetic.nvfp4_rounding(inverse_input_scale)


def nvfp4_weight_only(method: Any, layer: Any) -> Decoded:
    method.process_weights_after_loading(layer)
    scales = layer.weight_scale, layer.weight_global_scale
    return arithmetic.decode_nvfp4(layer.weight, *scales), None


def mxfp4(method: Any, layer: Any) -> Decoded:
    method.process_weights_after_loading(layer)
    return arithmetic.decode_mx(layer.weight, layer.weight_scale), None


def integers(method: Any, layer: Any) -> Decoded:
    """This method's own processing is all repacking, apart from one check of the shape."""
    if method.has_g_idx:
        raise NotEmulatedError("integer weights with a g_idx")
    columns, rows = method.kernel_config.partition_weight_shape
    padded_rows = rows + -rows % wna16.MARLIN_TILE_N
    wna16._check_marlin_supports_padded_shape(padded_rows, columns, columns, method.group_size)
    zeros = None if method.symmetric else layer.weight_zero_point.data
    stored = layer.weight_packed.data, layer.weight_scale.data
    return arithmetic.decode_integers(*stored, 32 // method.pack_factor, zeros), None


# By the name of SGLang's method, or of its scheme in compressed-tensors' layout.
DECODERS: dict[str, Callable[[Any, Any], Decoded]] = {
    "CompressedTensorsW8A8Fp8": fp8,
    "ModelOptFp8LinearMethod": fp8,
    "Fp8LinearMethod": fp8,
    "CompressedTensorsW8A16Fp8": fp8_weight_only,
    "CompressedTensorsW4A4Fp4": nvfp4,
    "ModelOptFp4LinearMethod": modelopt_nvfp4,
    "CompressedTensorsW4A16Fp4": nvfp4_weight_only,
    "ModelOptNvFp4A16LinearMethod": nvfp4_weight_only,
    "CompressedTensorsW4A16Mxfp4": mxfp4,
    "CompressedTensorsWNA16": integers,
}


def is_quantized(layer: Any) -> bool:
    is_linear = isinstance(layer, LinearBase | ParallelLMHead)
    return is_linear and not isinstance(layer.quant_method, UNQUANTIZED)


def prepare(layer: Any) -> None:
    method = getattr(layer, "scheme", None) or layer.quant_method
    if not (decode := DECODERS.get(type(method).__name__)):
        raise NotEmulatedError(f"linear layers of {type(method).__name__}")
    weight, rounding = decode(method, layer)
    layer.decoded = weight.to(torch.get_default_dtype()), rounding
    method.apply = method.apply_weights = apply_decoded


def apply_decoded(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    weight, rounding = layer.decoded
    return multiply(x, weight, bias, rounding)


def apply_unquantized(method: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return multiply(x, layer.weight, bias)


def replace(name: str, function: Callable[..., Any]) -> None:
    """Replace one of SGLang's functions, in every module that has imported it too."""
    HookRegistry._apply_target(f"sglang.{name}", [(HookType.REPLACE, function, None)])


for unquantized in UNQUANTIZED:
    unquantized.apply = apply_unquantized
# SGLang would multiply by an unquantized head itself, and knows a quantized one by its repacking.
logits_processor.should_apply_lm_head_quant_method = lambda _, method: method is not None
for repack in (
    "marlin_utils_fp8.prepare_fp8_layer_for_marlin",
    "marlin_utils_fp4.prepare_nvfp4_layer_for_marlin",
    "marlin_utils_fp4.prepare_mxfp4_layer_for_marlin",
    "marlin_utils_fp4.prepare_moe_nvfp4_layer_for_marlin",
):
    replace(f"srt.layers.quantization.{repack}", lambda *_, **__: None)
# The loader uses this to requantize a fused layer's members to one shared scale.
replace("srt.layers.quantization.utils.scaled_fp8_quant", lambda x, by: (to_fp8(x, by), by))
# Choose the methods that a Blackwell GPU would. ModelOpt's also moves its scales to that GPU.
CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
modelopt_quant.get_platform = lambda: SimpleNamespace(is_blackwell=True)
torch.Tensor.cuda = lambda tensor, *_, **__: tensor  # type: ignore[method-assign, assignment]
