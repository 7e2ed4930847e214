"""Quantize activations and dequantize weights as SGLang's CUDA kernels do.

SGLang has torch code for little of this. Its kernels multiply by a scale's reciprocal.
"""

import torch
from torch import Tensor

from quant_pipeline.serving.torch_kernels import FP8, FP8_HIGHEST, Rounding, scaled

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
NVFP4_GROUP, MX_GROUP = 16, 32


def fp8_rounding(static_scale: Tensor | None = None, group: int | None = None) -> Rounding:
    """Fake-quantize to FP8 by a static scale, or else by each token's or group's own."""

    def rounding(x: Tensor) -> Tensor:
        groups = x.float().unflatten(-1, (-1, group or x.shape[-1]))
        if (scale := static_scale) is None:
            scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) * (1 / FP8_HIGHEST)
        return (_to_e4m3(groups * (1 / scale)) * scale).flatten(-2)

    return rounding


def nvfp4_rounding(inverse_global_scale: Tensor) -> Rounding:
    def rounding(x: Tensor) -> Tensor:
        groups = x.float().unflatten(-1, (-1, NVFP4_GROUP))
        stored = _to_e4m3(inverse_global_scale * (groups.abs().amax(-1, keepdim=True) * (1 / 6)))
        scale = stored / inverse_global_scale
        return (_to_e2m1(groups * torch.where(scale > 0, 1 / scale, 0)) * scale).flatten(-2)

    return rounding


def round_mxfp8(x: Tensor) -> Tensor:
    groups = x.float().unflatten(-1, (-1, MX_GROUP))
    needed = groups.abs().amax(-1, keepdim=True) / FP8_HIGHEST
    scale = needed.log2().ceil().clamp(min=-126).exp2()
    return (_to_e4m3(groups / scale) * scale).flatten(-2)


def _to_e4m3(x: Tensor) -> Tensor:
    return x.clamp(-FP8_HIGHEST, FP8_HIGHEST).to(FP8).float()


def _to_e2m1(x: Tensor) -> Tensor:
    step = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return ((x / step).round() * step).clamp(-6, 6)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """Unpack unsigned codes along the last axis, lowest bits first."""
    shifts = torch.arange(0, 8 * packed.element_size(), bits, dtype=torch.int32)
    return ((packed.int()[..., None] >> shifts) & (2**bits - 1)).flatten(-2)


def decode_fp4(packed: Tensor, scales: Tensor, group: int) -> Tensor:
    return scaled(torch.cat([E2M1, -E2M1])[unpack(packed, 4)], scales, (1, group))


def decode_nvfp4(packed: Tensor, scales: Tensor, global_scale: Tensor) -> Tensor:
    """Dequantize NVFP4. There may be one global scale, or one for each row."""
    return scaled(decode_fp4(packed, scales, NVFP4_GROUP), global_scale)


def decode_mx(weight: Tensor, exponents: Tensor) -> Tensor:
    """Dequantize MXFP8, or packed MXFP4. The scales are E8M0."""
    scales = (exponents.float() - 127).exp2()
    if weight.dtype == FP8:
        return scaled(weight, scales, (1, MX_GROUP))
    return decode_fp4(weight, scales, MX_GROUP)


def decode_integers(packed: Tensor, scales: Tensor, bits: int, zeros: Tensor | None) -> Tensor:
    """Dequantize integer weights. Codes are packed along columns, and zero points along rows."""
    codes = unpack(packed, bits).unflatten(1, (scales.shape[1], -1))
    codes = codes - (2 ** (bits - 1) if zeros is None else unpack(zeros.T, bits).T[..., None])
    return (codes * scales.float()[..., None]).flatten(1)


def unswizzle(scales: Tensor) -> Tensor:
    """Undo `swizzle_blockscale`, which tiles a matrix of block scales. Its padding stays."""
    rows, columns = scales.shape
    tiles = scales.reshape(rows // 128, columns // 4, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(rows, columns)
