"""What every quantized kernel comes to: round the input, decode the weight, and multiply.

Wherever vLLM has a torch version of a step, that is what runs.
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
# Rounding inputs is chaotic. Without it, a single misread layer stands out from the noise.
rounds_inputs = True


class NotEmulatedError(Exception):
    """The plugin lacks something. That says nothing of the checkpoint."""


def multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, rounding: Rounding | None = None
) -> Tensor:
    """In float32, as GPUs accumulate, and as CPUs without bfloat16 do ten times faster."""
    rows = x.reshape(-1, x.shape[-1])
    if rounding and rounds_inputs:
        rows = rounding(rows.contiguous()).to(x.dtype)
    bias = None if bias is None else bias.float()
    product = torch.nn.functional.linear(rows.float(), weight.float(), bias)
    return product.to(x.dtype).view(*x.shape[:-1], len(weight))


def scaled(codes: Tensor, scales: Tensor, block: Sequence[int] | None = None) -> Tensor:
    """Codes [row, column] times one scale, one a row, or one a block, of which some may be cut."""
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
    """The scale follows vLLM's Triton kernel, `_compute_quant_and_scale` in mxfp4_utils.py."""
    blocks = x.float().unflatten(-1, (-1, 32))
    amax = (blocks.abs().amax(-1, keepdim=True).view(torch.int32) + 0x200000) & 0x7F800000
    scale = (amax.view(torch.float32) / 4).clamp(min=2.0**-126)
    return (nvfp4_emulation_utils.cast_to_fp4(blocks / scale) * scale).flatten(-2)


def decode_integers(
    packed: Tensor, scales: Tensor, kind: Any = scalar_types.uint4b8, zeros: Tensor | None = None
) -> Tensor:
    """compressed-tensors packs codes along the columns, and zero points along the rows."""
    codes = unpack_quantized_values_into_int32(packed, kind, 1).unflatten(1, (scales.shape[1], -1))
    if zeros is None:
        codes = codes - 2 ** (kind.size_bits - 1)
    else:
        codes = codes - unpack_quantized_values_into_int32(zeros, kind, 0)[..., None]
    return (codes * scales.float()[..., None]).flatten(1)


def w4a8_scales(scales: Tensor, quantizer: QuantFP8) -> Tensor:
    """CUTLASS holds a row's group scales in FP8 (`convert_bf16_scales_to_fp8`, for GPUs only)."""
    codes, row_scales = quantizer(scales.contiguous())
    return scaled((codes.float() / 8).to(FP8), row_scales * 8)
