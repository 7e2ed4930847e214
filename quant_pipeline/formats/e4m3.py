"""Casts to and from E4M3. On a CPU torch's own go one value at a time.

E4M3's seven bits of magnitude are the top of a float16's that is 256 times smaller, subnormals
included, so whole vectors can be shifted instead.
"""

import torch
from torch import Tensor

from quant_pipeline.formats.repeats import shapes_decide_cost

SHIFT, FACTOR = 7, 256.0
# Values at a time, so that each step finds the last one's result in the cache.
CPU_CHUNK = 1 << 17


@shapes_decide_cost
def encode(values: Tensor) -> Tensor:
    """For float32 values that E4M3 holds exactly."""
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
    """As float32. On a CPU, NaN comes out as 480: `has_nan` finds it."""
    if not codes.is_cpu:
        return codes.float()
    values = torch.empty(codes.shape)
    pieces = (one.reshape(-1).split(CPU_CHUNK) for one in (codes.view(torch.int8), values))
    for piece, out in zip(*pieces, strict=True):
        # The sign is extended into the top two bits, and belongs only in the first.
        bits = piece.short().bitwise_left_shift_(SHIFT).bitwise_and_(~0x4000)
        out.copy_(bits.view(torch.float16)).mul_(FACTOR)
    return values


def has_nan(codes: Tensor) -> bool:
    """Its two NaNs are the largest signed byte and the largest unsigned one."""
    return bool(codes.view(torch.int8).max() == 0x7F or codes.view(torch.uint8).max() == 0xFF)
