"""Dequantize a few weights of each quantized layer from SGLang's own parameters.

The arithmetic follows SGLang's kernels, and its preparation of the scales after the load.
"""

import bisect
import itertools
import math
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from quant_pipeline.serving.sglang_cpu.probe.tracing import Index, Region, Tracer

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
# From each tensor of the files, this many weights are taken besides the first and the last.
RANDOM_WEIGHTS = 6
# The first and the last experts of a layer, which include a fused shared expert.
EXPERTS_AT_EACH_END = 2
BYTES_IN_MXFP4_BLOCK = 16


def samples(model: nn.Module, tracer: Tracer) -> Iterator[dict[str, Any]]:
    for module in model.modules():
        for prefix in ("", "w13_", "w2_"):
            layer = _Layer(module, prefix, tracer)
            if layer.codes is not None and layer.scales is not None:
                yield from layer.samples()


class _Layer:
    """A linear layer, or one of the two stacked projections of a layer's routed experts."""

    def __init__(self, module: nn.Module, prefix: str, tracer: Tracer) -> None:
        self.module, self.prefix, self.tracer = module, prefix, tracer
        self.codes: Any = self._parameter("weight_packed", "weight")
        self.scales: Any = self._parameter("weight_scale", "weight_scale_inv")

    def samples(self) -> Iterator[dict[str, Any]]:
        for index in self._chosen_indices():
            origin = self.tracer.origin(self.codes, index)
            if origin and origin[0].endswith("_blocks"):
                origin = _in_one_expert(*origin)
            if origin and len(origin[1]) == 2:
                yield {
                    "tensor": origin[0],
                    "index": origin[1],
                    "weight": self._weight(index),
                    "input_scale": self._input_scale(index),
                }

    def _chosen_indices(self) -> Iterator[Index]:
        generator, whole = random.Random(0), Region.of(self.codes)
        for write in self.tracer.history(self.codes).writes:
            shape = write.target.shape
            if not write.is_loaded or 0 in shape:
                continue
            places = [[0] * len(shape), [size - 1 for size in shape]]
            places += [[*map(generator.randrange, shape)] for _ in range(RANDOM_WEIGHTS)]
            for place in places:
                index = whole.index_of(write.target.offset_of(tuple(place)))
                if index is None or (self.prefix and not self._is_at_an_end(index[0])):
                    break
                yield index

    def _is_at_an_end(self, expert: int) -> bool:
        return not EXPERTS_AT_EACH_END <= expert < len(self.codes) - EXPERTS_AT_EACH_END

    def _weight(self, index: Index) -> float:
        stored = self.tracer.element(self.codes, index)
        if stored.is_floating_point():
            code = stored.float().item()
        elif stored.dtype == torch.int32:
            code = (int(stored) & 15) - 8 - self._zero_point(index)
        else:
            code = E2M1[int(stored) & 7] * (-1 if int(stored) & 8 else 1)
        return code * self._scale(index) * self._global_scale(index)

    def _zero_point(self, index: Index) -> int:
        """Return the zero point of an int4 group. Those of eight outputs share a word."""
        if (zeros := self._parameter("weight_zero_point")) is None:
            return 0
        *expert, first, second = self._scale_index(index)
        # Experts may be stored with their outputs last.
        if zeros.shape[-2] == self.scales.shape[-2]:
            word, nibble = (first, second // 8), second % 8
        else:
            word, nibble = (first // 8, second), first % 8
        return (int(self.tracer.element(zeros, (*expert, *word))) >> 4 * nibble & 15) - 8

    def _scale(self, index: Index) -> float:
        stored = self.tracer.element(self.scales, self._scale_index(index))
        return 2.0 ** (int(stored) - 127) if stored.dtype == torch.uint8 else stored.float().item()

    def _scale_index(self, index: Index) -> Index:
        shape, grid = self.codes.shape, self.scales.shape
        widths = getattr(self.module, "logical_widths", None) or [shape[0]]
        if not self.prefix and grid == (len(widths),):
            return (bisect.bisect(list(itertools.accumulate(widths)), index[0]),)
        # A partial block at the end has a scale of its own.
        blocks = (_block_size(size, count) for size, count in zip(shape, grid, strict=False))
        return tuple(place // block for place, block in zip(index, blocks, strict=False))

    def _global_scale(self, index: Index) -> float:
        """Return NVFP4's global scale. Fused layers share their largest, or the gate's."""
        multipliers, divisors = map(self._parameter, ("weight_scale_2", "weight_global_scale"))
        if (stored := divisors if multipliers is None else multipliers) is None:
            return 1
        values = self._values(stored, index)
        value = values[0] if self.prefix else max(values)
        return value if divisors is None else _reciprocal(value)

    def _input_scale(self, index: Index) -> float | None:
        multipliers, divisors = map(self._parameter, ("input_scale", "input_global_scale"))
        if (stored := divisors if multipliers is None else multipliers) is None:
            return None
        if not self.tracer.history(stored).origins:
            return None
        values = self._values(stored, index)
        if divisors is None:
            return max(values)
        return _reciprocal(min(values) if self.prefix else max(values))

    def _values(self, scales: Tensor, index: Index) -> list[float]:
        """Return a layer's per-tensor scales, or those of one expert."""
        expert = index[:1] if self.prefix and scales.ndim else ()
        places = itertools.product(*map(range, scales.shape[len(expert) :]))
        return [self.tracer.element(scales, (*expert, *at)).float().item() for at in places]

    def _parameter(self, *names: str) -> Tensor | None:
        found = (self.module._parameters.get(self.prefix + name) for name in names)
        return next((parameter for parameter in found if parameter is not None), None)


def _in_one_expert(tensor: str, index: Index) -> tuple[str, Index]:
    """Name a byte of gpt-oss's stacked codes as the checks do, by its expert's own matrix."""
    (experts, _, projection), (expert, row, block, octet) = tensor.rpartition("."), index
    name = f"{experts}.{expert}.{projection.removesuffix('_blocks')}.weight"
    return name, (row, block * BYTES_IN_MXFP4_BLOCK + octet)


def _block_size(size: int, count: int) -> int:
    block = math.ceil(size / count)
    return 128 if 64 < block < 128 and math.ceil(size / 128) == count else block


def _reciprocal(value: float) -> float:
    return 1 / value if value else math.inf
