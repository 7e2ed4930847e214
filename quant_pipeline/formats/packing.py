"""Pack codes and block scales into the fewest bytes that hold them, and unpack them again.

A tensor's dtype says whether it is packed. Four-bit codes become uint8, with the first of two
columns in the low nibble. Block scales take their quantizer's scale type, with E8M0 as uint8. These
encodings are part of the stored format. No value is ever changed: a tensor that packing would
round stays as it is, so that the checks see a NaN, and a source's float32 scales survive.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from quant_pipeline.formats import e4m3
from quant_pipeline.formats.scheme import E2M1, E4M3, INT4, Element, Quantizer

# The value of each nibble.
NIBBLES = {
    E2M1: [sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)],
    INT4: [float(value) for value in (*range(8), *range(-8, 0))],
}
SCALE_DTYPES = {"e4m3": torch.float8_e4m3fn, "e8m0": torch.uint8, "half": torch.bfloat16}
MANTISSA_BITS = 23
NEGATIVE_ZERO = 0x80


def pack_codes(codes: Tensor, element: Element) -> Tensor:
    """Pack E4M3 codes [..., row, column]."""
    if element not in NIBBLES or codes.dtype == torch.uint8:
        return codes
    pairs = codes.contiguous().view(torch.uint16).int()
    packed = _byte_of_pair(element, codes.device).index_select(0, pairs.flatten())
    return packed.to(torch.uint8).view(pairs.shape) if (packed >= 0).all() else codes


def code_values(codes: Tensor, element: Element) -> Tensor:
    """Return packed or E4M3 codes as float32."""
    if codes.dtype != torch.uint8:
        return e4m3.decode(codes)
    pairs = _pair_of_byte(element, codes.device).index_select(0, codes.flatten().int())
    return pairs.view(torch.float32).view(*codes.shape[:-1], -1)


def pack_scales(scales: Tensor, quantizer: Quantizer) -> Tensor:
    """Pack float32 block scales."""
    dtype = SCALE_DTYPES.get(quantizer.scale_type or "")
    if dtype is None or scales.dtype != torch.float32:
        return scales
    if dtype == torch.uint8:
        packed = (scales.view(torch.int32) >> MANTISSA_BITS).to(dtype)
    else:
        packed = scales.to(dtype) if dtype == torch.bfloat16 else e4m3.encode(scales)
    is_exact = scale_values(packed) == scales
    if dtype == torch.float8_e4m3fn:  # On a CPU, 480 is encoded as NaN, and decoded as 480 again.
        is_exact &= scales <= E4M3.highest
    return packed if is_exact.all() else scales


def scale_values(scales: Tensor) -> Tensor:
    """Return packed or float32 block scales as float32."""
    if scales.dtype == torch.uint8:
        return (scales.int() << MANTISSA_BITS).view(torch.float32)
    return e4m3.decode(scales) if scales.dtype == torch.float8_e4m3fn else scales.float()


@cache
def _pair_of_byte(element: Element, device: torch.device) -> Tensor:
    """Return a table of each byte's two float32 values, viewed as one int64."""
    nibbles, octets = np.array(NIBBLES[element], np.float32), np.arange(256)
    pairs = np.stack([nibbles[octets & 15], nibbles[octets >> 4]], 1)
    return torch.from_numpy(pairs.view(np.int64).ravel()).to(device)


@cache
def _byte_of_pair(element: Element, device: torch.device) -> Tensor:
    """Return a table of the byte for each two E4M3 codes, or -1 if either is not on the grid."""
    nibbles = np.full(256, -1, np.int16)
    # An integer has no negative zero, although rounding produces one.
    nibbles[NEGATIVE_ZERO] = 0
    nibbles[[_as_e4m3(value) for value in NIBBLES[element]]] = range(16)
    high, low = np.meshgrid(nibbles, nibbles, indexing="ij")
    table = np.where((high < 0) | (low < 0), -1, high << 4 | low).astype(np.int16)
    return torch.from_numpy(table.ravel()).to(device)


def _as_e4m3(value: float) -> int:
    """Return the E4M3 byte of a value that it holds exactly, in the way of `e4m3.encode`."""
    bits = int(np.float16(value / e4m3.FACTOR).view(np.uint16))
    return (bits >> e4m3.SHIFT) & 0x7F | (bits >> 8) & 0x80
