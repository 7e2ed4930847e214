"""The Triton kernels of `rounding.py`, and its arithmetic for use in other kernels.

Division is `tl.div_rn` throughout, because `/` is approximate on a GPU and would change ties.
"""
# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def floor_power_of_two(x):
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def round_to_grid(x, grid):
    lowest, highest, min_normal, spacing = grid
    x = tl.clamp(x, lowest, highest, propagate_nan=tl.PropagateNan.ALL)
    # Floats near 1.5 * 2^23 steps are one step apart, so the sum rounds x, with ties to even.
    shift = tl.maximum(floor_power_of_two(x), min_normal) * (spacing * 12582912.0)
    return (x + shift) - shift


@triton.jit
def round_with_scale(x, scale, grid):
    return round_to_grid(tl.div_rn(x, scale), grid) * scale


@triton.jit
def storable_scales(scales, rule, SCALE_TYPE: tl.constexpr):
    scales = tl.maximum(scales, rule[1])
    if SCALE_TYPE == "e4m3":
        scales = round_to_grid(scales, (-448.0, 448.0, 0.015625, 0.125))
    elif SCALE_TYPE == "e8m0":
        below = floor_power_of_two(scales)
        scales = tl.where(below < scales, 2 * below, below)
    elif SCALE_TYPE == "half":
        scales = scales.to(tl.bfloat16).to(tl.float32)
    return scales


@triton.jit
def range_scales(amax, rule, SCALE_TYPE: tl.constexpr):
    if SCALE_TYPE == "e8m0":
        amax = floor_power_of_two(amax.to(tl.int32, bitcast=True) + (1 << 21))
    return storable_scales(tl.div_rn(amax, rule[0]), rule, SCALE_TYPE)


@triton.jit
def tile_places(block, count, size, first, WIDTH: tl.constexpr):
    """Return the offsets of WIDTH values in each block of a [count, size] tensor, and a mask."""
    column = first + tl.arange(0, WIDTH)[None, :]
    return block * size + column, (block < count) & (column < size)


@triton.jit
def block_amax(x, block, count, size: tl.constexpr, WIDTH: tl.constexpr):
    amax = tl.zeros(block.shape, tl.float32)
    for first in range(0, size, WIDTH):
        place, inside = tile_places(block, count, size, first, WIDTH)
        values = tl.load(x + place, inside, 0.0).to(tl.float32)
        amax = tl.maximum(amax, tl.max(tl.abs(values), 1, keep_dims=True))
    return amax


@triton.jit
def fake_quantize_kernel(
    x, out, global_scales, count, size: tl.constexpr, blocks_per_global_scale,
    grid, rule, SCALE_TYPE: tl.constexpr, BLOCKS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    global_scale = tl.load(global_scales + block // blocks_per_global_scale, block < count, 1.0)
    scale = 1.0
    if SCALE_TYPE is not None:
        amax = tl.div_rn(block_amax(x, block, count, size, WIDTH), global_scale)
        scale = range_scales(amax, rule, SCALE_TYPE)
    for first in range(0, size, WIDTH):
        place, inside = tile_places(block, count, size, first, WIDTH)
        values = tl.div_rn(tl.load(x + place, inside, 0.0).to(tl.float32), global_scale)
        tl.store(out + place, round_with_scale(values, scale, grid) * global_scale, inside)


@triton.jit
def decode(stored):
    """Return the float32 value of an E4M3 byte (int8), an E8M0 byte (uint8) or a float."""
    if stored.dtype == tl.int8:
        values = ((stored.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True) * 256.0
    elif stored.dtype == tl.uint8:
        values = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        values = stored
    return values.to(tl.float32)


@triton.jit
def decode_nibbles(nibbles, IS_INT4: tl.constexpr):
    if IS_INT4:
        values = ((nibbles ^ 8) - 8).to(tl.float32)
    else:
        # Like E4M3's, E2M1's bits are the top bits of a much smaller float16.
        bits = ((nibbles & 7) << 9 | (nibbles & 8) << 12).to(tl.int16)
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    return values


@triton.jit
def dequantize_kernel(
    codes, block_scales, global_scales, out,
    columns, down, across, rows_per_global_scale, IS_INT4: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    place, inside = row * columns + column, column < columns
    if codes.dtype.element_ty == tl.uint8:
        pairs = tl.load(codes + place // 2, inside, 0).to(tl.int32)
        values = decode_nibbles((pairs >> column % 2 * 4) & 15, IS_INT4)
    else:
        values = decode(tl.load(codes + place, inside, 0))
    block = row // down * (columns // across) + column // across
    values *= decode(tl.load(block_scales + block, inside, 0))
    tl.store(out + place, values * tl.load(global_scales + row // rows_per_global_scale), inside)


@triton.jit
def empty_kernel(x):
    pass
