"""Read a source's tensors, and dequantize those of a pre-quantized source."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quant_pipeline.checkpoint.encoded import GIVE_ORIGINAL, EncodedInfo, one_expert
from quant_pipeline.checkpoint.files import DTYPES, TensorInfo, read_stack
from quant_pipeline.checkpoint.integer_config import GPTQ, IntegerWeights
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import e4m3
from quant_pipeline.formats.scheme import E2M1, E4M3, INT4, Element

FP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@dataclass(frozen=True)
class PrequantizedWeight:
    """One matrix of a pre-quantized source: weight = codes * scales * whole, all in float32.

    `weight` also works on a stack, in which every tensor has one more axis in front.
    """

    # [output, input]
    codes: Tensor
    # One for each block.
    scales: Tensor
    block: tuple[int, int]
    whole: Tensor
    # None if zero points, act order or smoothing mean that the codes fit none of our element types.
    element: Element | None

    def weight(self) -> Tensor:
        """Dequantize the matrix in place, which overwrites `codes`."""
        (rows, columns), (down, across) = self.codes.shape[-2:], self.block
        scales = (self.scales * self.whole).repeat_interleave(down, -2)[..., :rows, :]
        whole_blocks = columns // across
        body, tail = self.codes.split([whole_blocks * across, columns % across], -1)
        body.unflatten(-1, (whole_blocks, across)).mul_(scales[..., :whole_blocks, None])
        tail.mul_(scales[..., -1:])
        return self.codes

    def flipped(self) -> "PrequantizedWeight":
        return replace(self, codes=self.codes.T, scales=self.scales.T, block=self.block[::-1])

    def part(self, rows: slice) -> "PrequantizedWeight | None":
        """Return a slice of the rows, or None if it starts inside a block."""
        first, last, _ = rows.indices(len(self.codes))
        down = min(self.block[0], last - first) if len(self.scales) == 1 else self.block[0]
        if first % down:
            return None
        scales = (
            self.scales if len(self.scales) == 1 else self.scales[first // down : -(-last // down)]
        )
        return replace(self, codes=self.codes[rows], scales=scales, block=(down, self.block[1]))


def read_plain(info: TensorInfo, device: torch.device | str = "cpu") -> Tensor:
    """Read a tensor as an unquantized model would hold it, dequantizing it on the device."""
    return read_plain_stack([info], device)[0]


def read_plain_stack(infos: Sequence[TensorInfo], device: torch.device | str = "cpu") -> Tensor:
    """Read tensors that have one `storage_of`, such as some experts' matrices, as one stack."""
    if not isinstance(first := infos[0], EncodedInfo):
        stack = read_stack(infos, pin=torch.device(device).type != "cpu")
        return stack.to(device, non_blocking=True)
    dtype = getattr(torch, DTYPES[first.dtype][1])
    plain = torch.empty(len(infos), *first.shape, dtype=dtype, device=device)
    if plain.ndim == 4:  # A whole tensor of experts may not fit in float32.
        for info, experts in zip(infos, plain, strict=True):
            for expert, matrix in enumerate(experts):
                matrix.copy_(read_plain(one_expert(info, expert, len(experts)), device))
        return plain
    parts = _read_parts(infos, device)
    weight = _decoded(parts, first).weight()
    if "smoothing" in parts:
        weight *= parts["smoothing"].float().reshape(len(infos), 1, -1)
    return plain.copy_(weight.mT if first.transposed else weight)


def storage_of(info: TensorInfo) -> tuple[object, ...]:
    """Describe how a tensor is stored, apart from where."""
    if not isinstance(info, EncodedInfo):
        return info.dtype, info.shape
    parts = ((name, storage_of(part)) for name, part in info.parts.items())
    return info.dtype, info.shape, info.packing, info.transposed, info.integers, *parts


def element_of(info: TensorInfo | None) -> Element | None:
    """Return the element type of a quantized tensor's codes, if one of our formats uses it."""
    if not isinstance(info, EncodedInfo):
        return None
    by_packing = {"fp4": E2M1, "int4": INT4, "int4 by rows": INT4}
    return E4M3 if info.parts["codes"].dtype == "F8_E4M3" else by_packing.get(info.packing)


def read_prequantized(info: EncodedInfo, device: torch.device | str = "cpu") -> PrequantizedWeight:
    stack = _decoded(_read_parts([info], device), info)
    return replace(stack, codes=stack.codes[0], scales=stack.scales[0], whole=stack.whole[0, 0, 0])


def decode_integers(parts: dict[str, Tensor], how: IntegerWeights) -> PrequantizedWeight:
    """Decode a stack of matrices in GPTQ's or AWQ's layout, for a source and for `check` alike."""
    scales, middle = parts["scales"].float().mT, 2 ** (how.bits - 1)

    def along_outputs(words: Tensor) -> Tensor:
        values = _unpack_words(words, how.bits)
        if how.layout != GPTQ:  # A word of AWQ's holds the even outputs, and then the odd ones.
            values = values.unflatten(-1, (-1, 2, 16 // how.bits)).mT.flatten(-3)
        return values.mT[:, : scales.shape[1]]

    words = parts["codes"]
    codes = _unpack_words(words.mT, how.bits) if how.layout == GPTQ else along_outputs(words)
    zeros = None
    # Marlin doesn't read the zero points of symmetric GPTQ, so tools don't always get them right.
    if not (how.layout == GPTQ and how.symmetric):
        zeros = (along_outputs(parts["zeros"]).float() + how.zero_offset) % (2 * middle) - middle
    block = 1, how.group_size or codes.shape[2]
    whole = torch.ones(len(codes), 1, 1, device=codes.device)
    signed = codes.contiguous().float().sub_(middle)
    plain = PrequantizedWeight(signed, scales, block, whole, INT4 if how.bits == 4 else None)
    return _with_groups(plain, zeros, parts.get("groups"))


def _with_groups(
    stack: PrequantizedWeight, zeros: Tensor | None, groups: Tensor | None
) -> PrequantizedWeight:
    """Subtract each group's zero point. `groups` gives each column's group, as `g_idx` does."""
    (down, across), columns = stack.block, stack.codes.shape[2]
    in_order = torch.arange(columns, device=stack.codes.device) // across
    is_reordered = groups is not None and bool((groups != in_order).any())
    if groups is not None and is_reordered:
        if ((groups < 0) | (groups >= stack.scales.shape[2])).any():
            raise Refusal("A g_idx tensor names a group that has no scale.", GIVE_ORIGINAL)
        in_order = groups.long()[:, None]
    index = in_order.expand(*stack.scales.shape[:2], columns)
    if zeros is not None and zeros.any():
        stack = replace(stack, codes=stack.codes - zeros.gather(2, index), element=None)
    if is_reordered:
        stack = replace(stack, scales=stack.scales.gather(2, index), block=(down, 1), element=None)
    return stack


def _unpack_words(words: Tensor, bits: int) -> Tensor:
    """Split the words along the last axis into unsigned values, the lowest bits first."""
    octets = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def _read_parts(infos: Sequence[Any], device: torch.device | str) -> dict[str, Tensor]:
    names = infos[0].parts
    return {name: read_plain_stack([info.parts[name] for info in infos], device) for name in names}


def _decoded(parts: dict[str, Tensor], info: EncodedInfo) -> PrequantizedWeight:
    """Turn the stacked parts of some matrices that are stored like `info` into their stack."""
    if info.integers:
        return decode_integers(parts, info.integers)
    codes, element, scales = _unpacked(parts["codes"], info), element_of(info), parts["scales"]
    count = len(codes)
    whole = torch.ones(count, device=codes.device)
    if scales.dtype == torch.float8_e4m3fn:  # Other formats hold a second scale for kernels only.
        whole = parts["multiplier"] if "multiplier" in parts else 1 / parts["divisor"].float()
    scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    scales = scales.reshape(count, scales.shape[1] if scales.ndim > 1 else 1, -1)
    down, across = (_block(codes.shape[axis], scales.shape[axis], info) for axis in (1, 2))
    if (zeros := parts.get("zeros")) is not None:
        zeros = _unpacked(zeros.mT, info).mT if zeros.dtype == torch.int32 else zeros.float()
        zeros = (zeros[:, : codes.shape[1]] if zeros.ndim > 1 else zeros).reshape(scales.shape)
    element = None if "smoothing" in parts and (parts["smoothing"] != 1).any() else element
    stack = PrequantizedWeight(codes, scales, (down, across), whole.float().view(-1, 1, 1), element)
    return _with_groups(stack, zeros, parts.get("groups"))


def _unpacked(stored: Tensor, info: EncodedInfo) -> Tensor:
    if stored.dtype == torch.float8_e4m3fn:
        return e4m3.decode(stored)
    if info.packing == "none":
        return stored.float()
    octets = stored.contiguous().view(torch.uint8).flatten(2)
    if info.packing == "int8":
        return octets.float() - 128
    # The low half of a byte comes first.
    axis = 1 if info.packing == "int4 by rows" else 2
    nibbles = torch.stack([octets & 15, octets >> 4], axis + 1).flatten(axis, axis + 1)
    if info.packing == "fp4":
        return torch.cat([FP4_MAGNITUDES, -FP4_MAGNITUDES]).to(stored.device)[nibbles.int()]
    # compressed-tensors adds 8, and ModelOpt stores two's complement.
    return (nibbles if axis == 2 else nibbles ^ 8).float() - 8


def _block(size: int, count: int, info: EncodedInfo) -> int:
    """Return the block size at which `count` scales cover `size` rows or columns."""
    named = (block for block in sorted(info.block_sizes) if math.ceil(size / block) == count)
    if block := size if count == 1 else next(named, 0 if size % count else size // count):
        return block
    cause = f"In {info.file.name}, {count} scales don't make blocks of a width of {size}."
    raise Refusal(cause, GIVE_ORIGINAL)
