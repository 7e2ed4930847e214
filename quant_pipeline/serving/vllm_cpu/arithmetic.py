"""The steps of every quantized kernel: quantize activations, dequantize weights and multiply.

Wherever vLLM has a torch implementation of a step, that implementation is used.
"""

from collections.abc import Callable, Sequence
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

Rounding = Callable[[Tensor], Tensor]
FP8, FP8_HIGHEST = torch.float8_e4m3fn, 448
# Activation quantization amplifies small numerical differences. With it turned off, a single
# misread layer stands out from the noise.
rounds_inputs = True


class NotEmulatedError(Exception):
    """The plugin doesn't emulate a feature, which implies nothing about the checkpoint."""


def multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, rounding: Rounding | None = None
) -> Tensor:
    """Multiply in float32, as GPUs accumulate. It is ten times faster on CPUs without bfloat16."""
    rows = x.reshape(-1, x.shape[-1])
    if rounding and rounds_inputs:
        rows = rounding(rows.contiguous()).to(x.dtype)
    bias = None if bias is None else bias.float()
    product = torch.nn.functional.linear(rows.float(), weight.float(), bias)
    return product.to(x.dtype).view(*x.shape[:-1], len(weight))


def scaled(codes: Tensor, scales: Tensor, block: Sequence[int] | None = None) -> Tensor:
    """Apply per-tensor, per-row or per-block scales to codes. The last blocks may be partial."""
    if block is None:
        return codes.float() * scales.float().reshape(-1, 1)
    spread = scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return codes.float() * spread[: codes.shape[0], : codes.shape[1]]


def to_fp8(x: Tensor, scale: Tensor | float) -> Tensor:
    return (x.float() / scale).clamp(-FP8_HIGHEST, FP8_HIGHEST).to(FP8)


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
