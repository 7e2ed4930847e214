"""Fast casts to and from FP8 E4M3. On a CPU, torch's own casts are not vectorized.

The seven magnitude bits of an E4M3 value are the top magnitude bits of a float16 that is 256 times
smaller, subnormals included, so a cast can be a vectorized bit shift.
"""

import torch
from torch import Tensor

from quant_pipeline.formats.repeats import shapes_decide_cost

SHIFT, FACTOR = 7, 256.0
# The number of values decoded at a time, so that intermediate results stay in the CPU cache.
CPU_CHUNK = 1 << 17


@shapes_decide_cost
def encode(values: Tensor) -> Tensor:
    """Cast float32 values that are exactly representable in E4M3."""
    if not values.is_cpu:
        return values.to(torch.float8_e4m3fn, memory_format=torch.contiguous_format)
    bits = (values * (1 / FACTOR)).half().view(torch.int16) >> SHIFT
    return (
        ((bits & 0x7F) | ((bits >> 1) & 0x80))
        .to(torch.uint8)
        .contiguous()
        .view(torch.float8_e4m3fn)
    )


@shapes_decide_cost
def decode(codes: Tensor) -> Tensor:
    """Cast E4M3 codes to float32. On a CPU, NaN becomes 480, so check with `has_nan`."""
    if not codes.is_cpu:
        return codes.float()
    values = torch.empty(codes.shape)
    pieces = (tensor.reshape(-1).split(CPU_CHUNK) for tensor in (codes.view(torch.int8), values))
    for piece, out in zip(*pieces, strict=True):
        # Sign extension sets the top two bits, but the float16 sign is only the first.
        bits = piece.short().bitwise_left_shift_(SHIFT).bitwise_and_(~0x4000)
        out.copy_(bits.view(torch.float16)).mul_(FACTOR)
    return values


def has_nan(codes: Tensor) -> bool:
    """Look for E4M3's two NaN encodings, which are the largest signed and unsigned bytes."""
    return bool(codes.view(torch.int8).max() == 0x7F or codes.view(torch.uint8).max() == 0xFF)
