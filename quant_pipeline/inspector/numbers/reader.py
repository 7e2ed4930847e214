"""Dequantize the weights of any known layout from their bytes.

This is written from the layouts' descriptions, and shares no arithmetic with the code that writes
them, so that a bug in a packer can't be cancelled by the same bug here. GPTQ's and AWQ's layouts
are never written, so their decoder is the one that reads sources.
"""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import scipy.linalg
import torch
from torch import Tensor

from quant_pipeline.checkpoint.files import read_stack, read_tensor
from quant_pipeline.checkpoint.integer_config import INTEGER_PARTS
from quant_pipeline.devices.copies import to_device
from quant_pipeline.engines.contract import COMPRESSED_TENSORS
from quant_pipeline.formats.scheme import INT4_BYTES, INT8_BYTES, INT8_PACKED, Quantizer, Scheme
from quant_pipeline.inspector.layouts.declaration import WEIGHT_SCALES
from quant_pipeline.inspector.stored import StoredCheckpoint, other_names
from quant_pipeline.models.decoding import decode_integers

# The value of each nibble: a sign, two bits of exponent and one of mantissa.
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
TWOS_COMPLEMENT = (*range(8), *range(-8, 0))
OFFSET_BY_EIGHT = tuple(range(-8, 8))
E8M0_BIAS = 127
OF_THE_INPUTS = ("input_scale", "input_global_scale", "activation_scale", "pre_quant_scale")


@dataclass(frozen=True)
class LinearInputs:
    """What a quantized linear layer does to its input, which is `quantize(prepare(x))`."""

    scheme: Scheme
    # The input scale as a multiplier, even if the layout stores its reciprocal. It is on the host.
    input_scale: Tensor | None
    pre_quant_scale: Tensor | None
    rotation: int | None

    def prepare(self, x: Tensor) -> Tensor:
        if self.pre_quant_scale is not None:
            x = (x * self.pre_quant_scale).to(x.dtype)
        return _rotate(x, self.rotation)


@dataclass(frozen=True)
class DecodedLinear(LinearInputs):
    """A dequantized linear layer, which computes `quantize(prepare(x)) @ weight.T`."""

    weight: Tensor

    def effective_weight(self) -> Tensor:
        """Return the weight with the rotation and `pre_quant_scale` folded into it."""
        weight = _rotate(self.weight, self.rotation)
        return weight if self.pre_quant_scale is None else weight * self.pre_quant_scale


def read_inputs(checkpoint: StoredCheckpoint, name: str, device: str) -> LinearInputs:
    """Read all that a linear layer does, except its weight."""
    scheme, tensors = _load(checkpoint, [name], device, with_weights=False)
    return _inputs(checkpoint, [name], scheme, tensors)[0]


def read_linear(checkpoint: StoredCheckpoint, name: str, device: str = "cpu") -> DecodedLinear:
    return read_linears(checkpoint, [name], device)[1][0]


def read_linears(
    checkpoint: StoredCheckpoint, names: list[str], device: str = "cpu"
) -> tuple[Tensor, list[DecodedLinear]]:
    """Dequantize linear layers of one shape together. Return the stack of weights, and each one."""
    if len({_outline(checkpoint, name) for name in names}) > 1:
        linears = [read_linear(checkpoint, name, device) for name in names]
        return torch.stack([linear.weight for linear in linears]), linears
    scheme, tensors = _load(checkpoint, names, device)
    # compressed-tensors divides by its global scales, and ModelOpt multiplies.
    divides = checkpoint.declared.layout == COMPRESSED_TENSORS
    weight, scales, blocks = _codes_and_scales(checkpoint, names[0], tensors)
    weight *= _spread(scales, blocks, weight)
    if scheme.weights.scale_type == "e4m3":
        whole = tensors[checkpoint.layout.GLOBAL_SCALE].float().reshape(-1, 1, 1)
        weight = weight.div_(whole) if divides else weight.mul_(whole)
    pairs = zip(_inputs(checkpoint, names, scheme, tensors), weight, strict=True)
    return weight, [DecodedLinear(**vars(inputs), weight=matrix) for inputs, matrix in pairs]


def _inputs(
    checkpoint: StoredCheckpoint, names: list[str], scheme: Scheme, tensors: dict[str, Tensor]
) -> list[LinearInputs]:
    divides = checkpoint.declared.layout == COMPRESSED_TENSORS
    absent: Any = [None] * len(names)
    input_scales = absent
    if divides and "input_global_scale" in tensors:
        input_scales = 1 / tensors["input_global_scale"].float().reshape(len(names)).cpu()
    elif (stored := tensors.get("input_scale", tensors.get("activation_scale"))) is not None:
        input_scales = stored.float().reshape(len(names)).cpu()
    smoothing = tensors["pre_quant_scale"].float() if "pre_quant_scale" in tensors else absent
    rotations = [_rotation(checkpoint, name) for name in names]
    return [*map(partial(LinearInputs, scheme), input_scales, smoothing, rotations)]


def read_cache_scales(checkpoint: StoredCheckpoint, attention: str) -> tuple[Tensor, Tensor]:
    """Return the scales of the keys and the values. A missing one is 1, as in the engines."""
    found = (checkpoint.headers.get(f"{attention}.{n}") for n in checkpoint.layout.CACHE_SCALES)
    key, value = (read_tensor(i).float().reshape(()) if i else torch.ones(()) for i in found)
    return key, value


def count_lost_blocks(checkpoint: StoredCheckpoint, name: str) -> int:
    """Count the blocks whose scale is zero although their codes are not."""
    codes, scales, blocks = _codes_and_scales(checkpoint, name, _load(checkpoint, [name], "cpu")[1])
    numbers = _spread(torch.arange(scales.numel()), blocks, codes).expand_as(codes)
    return int((scales.flatten()[numbers[codes != 0].unique()] == 0).sum())


def _outline(checkpoint: StoredCheckpoint, name: str) -> tuple[object, ...]:
    linear, scheme = checkpoint.known[name]
    return scheme, *((leaf, info.dtype, info.shape) for leaf, info in linear.tensors.items())


def _load(
    checkpoint: StoredCheckpoint, names: list[str], device: str, with_weights: bool = True
) -> tuple[Scheme, dict[str, Tensor]]:
    """Read the tensors of linear layers that are alike, each kind as one stack."""
    first, scheme = checkpoint.known[names[0]]
    linears, pin = [checkpoint.known[name][0] for name in names], device != "cpu"
    return scheme, {
        leaf: to_device(read_stack([linear.tensors[leaf] for linear in linears], pin), device)
        for leaf in first.tensors
        if with_weights or leaf in OF_THE_INPUTS
    }


def _codes_and_scales(
    checkpoint: StoredCheckpoint, name: str, tensors: dict[str, Tensor]
) -> tuple[Tensor, Tensor, Quantizer]:
    """Return a stack's codes less their zero points, its scales, and the blocks that they cover."""
    scheme, integers = checkpoint.known[name][1], checkpoint.declared.integers
    if integers and (how := integers.weights(other_names(name))):
        parts = {part: tensors[leaf] for part, leaf in INTEGER_PARTS.items() if leaf in tensors}
        decoded = decode_integers(parts, how)
        return decoded.codes, decoded.scales, replace(scheme.weights, block=decoded.block)
    codes, blocks = _codes(checkpoint, scheme, tensors), scheme.weights

    def by_block(by_group: Tensor) -> Tensor:
        if not scheme.weights.act_order:
            return by_group
        return by_group.gather(2, tensors["weight_g_idx"].long()[:, None].expand_as(codes))

    if blocks.act_order:
        blocks = replace(blocks, block=(1, 1))
    if not blocks.symmetric:
        zeros = _unpack_offset(tensors["weight_zero_point"].mT, blocks).mT[:, : codes.shape[1]]
        codes -= _spread(by_block(zeros), blocks, codes)
    return codes, by_block(_block_scales(scheme, tensors)), blocks


def _codes(checkpoint: StoredCheckpoint, scheme: Scheme, tensors: dict[str, Tensor]) -> Tensor:
    stored = tensors["weight_packed" if "weight_packed" in tensors else "weight"]
    if scheme.weights.kind is INT8_PACKED:
        return _unpack_offset(stored, scheme.weights)
    if scheme.weights.kind in (INT4_BYTES, INT8_BYTES):
        return stored.float()
    if scheme.weights.element.bits == 8 and stored.is_cpu and stored.numel() % 2 == 0:
        pairs = stored.reshape(-1).view(torch.uint16).int()
        return _fp8_pairs().index_select(0, pairs).view(torch.float32).view(stored.shape)
    if scheme.weights.element.bits == 8:
        return stored.float()
    if not scheme.weights.is_integer:
        return _unpack(stored, E2M1)
    if checkpoint.declared.layout == COMPRESSED_TENSORS:
        return _unpack_offset(stored, scheme.weights)
    # ModelOpt packs int4 from two adjacent rows into a byte. Other packings use adjacent columns.
    return _unpack(stored.mT, TWOS_COMPLEMENT).mT.contiguous()


def _unpack_offset(packed: Tensor, integers: Quantizer) -> Tensor:
    """Unpack compressed-tensors' integers, which it offsets to make them unsigned."""
    if integers.element.bits == 4:
        return _unpack(packed, OFFSET_BY_EIGHT)
    octets = packed.reshape(-1).contiguous().view(torch.uint8)
    return octets.view(*packed.shape[:-1], -1).float().sub_(128)


@cache
def _fp8_pairs() -> Tensor:
    """Build a table of the float32 values of every pair of FP8 bytes.

    On a CPU, looking them up is several times faster than torch's cast.
    """
    every = torch.arange(1 << 16).to(torch.uint16).view(torch.float8_e4m3fn)
    return every.float().view(torch.int64)


def _unpack(packed: Tensor, values: tuple[float, ...]) -> Tensor:
    """Unpack two values from each byte of a row, low nibble first. Words are little-endian."""
    indices = packed.reshape(-1).contiguous().view(torch.uint8).int()
    return (
        _nibbles(values, packed.device)
        .index_select(0, indices)
        .view(torch.float32)
        .view(*packed.shape[:-1], -1)
    )


@cache
def _nibbles(values: tuple[float, ...], device: torch.device) -> Tensor:
    pairs = [(values[byte & 15], values[byte >> 4]) for byte in range(256)]
    return torch.tensor(pairs, dtype=torch.float32, device=device).flatten().view(torch.int64)


def _block_scales(scheme: Scheme, tensors: dict[str, Tensor]) -> Tensor:
    stored = next(tensors[leaf] for leaf in WEIGHT_SCALES if leaf in tensors).float()
    return torch.exp2(stored - E8M0_BIAS) if scheme.weights.scale_type == "e8m0" else stored


def _spread(per_block: Tensor, blocks: Quantizer, stack: Tensor) -> Tensor:
    """Repeat each block's value so that the result broadcasts over a stack of matrices."""
    count, rows, columns = stack.shape
    spread = per_block.reshape(count, *blocks.scale_grid(rows, columns))
    for axis, size in enumerate(blocks.block, 1):
        if size is not None and size > 1:
            spread = spread.repeat_interleave(size, axis)
    return spread[:, :rows, :columns]


def _rotation(checkpoint: StoredCheckpoint, name: str) -> int | None:
    for rotation in checkpoint.declared.rotations:
        if rotation.applies_to(name):
            return rotation.size or checkpoint.dimensions(name)[1]
    return None


def _rotate(x: Tensor, size: int | None) -> Tensor:
    if size is None:
        return x
    return (x.float().reshape(-1, size) @ _hadamard(size, x.device)).view(x.shape).to(x.dtype)


@cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    return torch.tensor(scipy.linalg.hadamard(size), dtype=torch.float32, device=device) / size**0.5
