"""Quantize activations and dequantize weights, with vLLM's own torch code wherever it has any."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils import mxfp8_utils, nvfp4_emulation_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    GroupShape,
    unpack_quantized_values_into_int32,
)
from vllm.scalar_type import scalar_types

from quant_pipeline.serving.torch_kernels import FP8, Rounding, scaled


def fp8_rounding(quantizer: QuantFP8, static_scale: Tensor | None = None) -> Rounding:
    def rounding(x: Tensor) -> Tensor:
        codes, scales = quantizer(x, static_scale)
        return scaled(codes, scales, quantizer.group_shape if quantizer.is_group_quant else None)

    return rounding


def by_token() -> QuantFP8:
    return QuantFP8(static=False, group_shape=GroupShape.PER_TOKEN)


def nvfp4_rounding(inverse_global_scale: Tensor) -> Rounding:
    return lambda x: nvfp4_emulation_utils.ref_nvfp4_quant_dequant(x, inverse_global_scale, 16)


def round_mxfp8(x: Tensor) -> Tensor:
    return mxfp8_utils.dequant_mxfp8_to_bf16(*mxfp8_utils.mxfp8_e4m3_quantize(x))


def round_mxfp4(x: Tensor) -> Tensor:
    """Fake-quantize to MXFP4, scaled as by `_compute_quant_and_scale` in vLLM's mxfp4_utils.py."""
    blocks = x.float().unflatten(-1, (-1, 32))
    amax = (blocks.abs().amax(-1, keepdim=True).view(torch.int32) + 0x200000) & 0x7F800000
    scale = (amax.view(torch.float32) / 4).clamp(min=2.0**-126)
    return (nvfp4_emulation_utils.cast_to_fp4(blocks / scale) * scale).flatten(-2)


def decode_integers(
    packed: Tensor, scales: Tensor, kind: Any = scalar_types.uint4b8, zeros: Tensor | None = None
) -> Tensor:
    """Dequantize integer weights. Codes are packed along columns, and zero points along rows."""
    codes = unpack_quantized_values_into_int32(packed, kind, 1).unflatten(1, (scales.shape[1], -1))
    if zeros is None:
        codes = codes - 2 ** (kind.size_bits - 1)
    else:
        codes = codes - unpack_quantized_values_into_int32(zeros, kind, 0)[..., None]
    return (codes * scales.float()[..., None]).flatten(1)


def w4a8_scales(scales: Tensor, quantizer: QuantFP8) -> Tensor:
    """Round group scales to FP8 for CUTLASS, like the GPU-only `convert_bf16_scales_to_fp8`."""
    codes, row_scales = quantizer(scales.contiguous())
    return scaled((codes.float() / 8).to(FP8), row_scales * 8)
