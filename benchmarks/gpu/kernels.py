"""Compare each Triton kernel with its reference in torch, on a GPU or in Triton's interpreter.

The inputs are mostly small multiples of a power of two. They make many ties, and keep sums exact in
any order, so that the results must be equal.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from inspect import unwrap
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from quant_pipeline.calibration.solvers import block_gptq, gptq, scales
from quant_pipeline.formats import FORMATS, e4m3, rounding, with_group
from quant_pipeline.formats.fused import LAUNCHERS
from quant_pipeline.formats.launchers import scales_each_row
from quant_pipeline.formats.scheme import E2M1, E4M3, FP8, INT4, INT4_AWQ, NVFP4, Quantizer

# A fused function, and its arguments.
Case = tuple[Callable[..., Any], tuple[Any, ...]]
# Longer than a kernel's tile, and no multiple of it.
LONG_ROW = 1152


def kernel_differences(device: str) -> Iterator[tuple[str, float, float]]:
    """Yield each kernel's name, its largest share of differing values, and the limit."""
    shares = defaultdict(list)
    with _rounding_interpreter() if device == "cpu" else nullcontext():
        for function, arguments in cases():
            reference = unwrap(function)
            expected = _results(reference, arguments, "cpu")
            actual = _results(LAUNCHERS[reference], arguments, device)
            shares[reference] += map(_share, expected, actual)
    for reference in LAUNCHERS:
        yield reference.__name__, max(shares[reference], default=1.0), 0


def cases() -> Iterator[Case]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        found = [*_fake_quantize(), *_dequantize(), *_search(), *_batches(), *_blocks()]
    return iter(found)


def quantizers() -> list[Quantizer]:
    """Return the quantizers of every format, and int4 with the smaller groups."""
    formats = [*FORMATS.values(), *(with_group(FORMATS["int4_awq"], size) for size in (32, 64))]
    return [*dict.fromkeys(q for one in formats for q in (one.weights, one.inputs) if q)]


def _ties(*shape: int, limit: int = 48) -> Tensor:
    return torch.randint(-limit, limit + 1, shape) / 8


def _fake_quantize() -> Iterator[Case]:
    x = torch.stack(
        [_ties(2, LONG_ROW), torch.randn(2, LONG_ROW) * torch.randn(LONG_ROW).exp() ** 4]
    )
    x[0, 1, :128] = 0
    for quantizer in quantizers():
        if scales_each_row(x, quantizer):
            scale = torch.tensor(2.0**-6) if quantizer.global_scale else None
            yield rounding.fake_quantize, (x.bfloat16(), quantizer, scale)
    # A NaN must survive, so that the checks for overflow see it.
    yield rounding.fake_quantize, (torch.tensor([[torch.nan, torch.inf, -1e30, 1e-40]]), FP8, None)
    # Scales for each matrix and for each row, and rows that aren't contiguous.
    yield rounding.fake_quantize, (x[..., :48].half(), NVFP4, torch.rand(2, 1, 1))
    yield rounding.fake_quantize, (x[..., :48], NVFP4, torch.rand(2, 2, 1))


def _dequantize() -> Iterator[Case]:
    codes = e4m3.encode(rounding.round_to_grid(torch.randn(2, 4, LONG_ROW) ** 7, E4M3))
    yield rounding.dequantize, (codes, torch.rand(2, 4, LONG_ROW // 16), E4M3, torch.rand(2, 1, 1))
    yield rounding.dequantize, (codes[0], torch.rand(2, 9).bfloat16(), E4M3)
    yield rounding.dequantize, (codes[1, :, :40], None, E4M3, torch.tensor(0.3))
    every_pair = torch.arange(256, dtype=torch.uint8).view(4, 64)
    e8m0 = torch.randint(100, 140, (4, 4), dtype=torch.uint8)
    yield rounding.dequantize, (every_pair, codes[0, :, :8], E2M1, torch.tensor(0.5))
    yield rounding.dequantize, (every_pair, e8m0, E2M1)
    yield rounding.dequantize, (every_pair, torch.rand(4, 1).bfloat16(), INT4)


def _search() -> Iterator[Case]:
    for quantizer in quantizers():
        multiples = scales.SCALE_MULTIPLES.get((quantizer.element.bits, quantizer.scale_type or ""))
        if multiples and quantizer.block[0] == 1 and not quantizer.scales_in_fp8:
            shape = (3, 3, quantizer.block[1]) if quantizer.block[1] else (1, 1, LONG_ROW)
            blocks, importance = torch.randn(2, *shape), torch.rand(2, 1, *shape[1:]) ** 4
            # Without importance all the scales tie, and the first must win.
            importance[1, 0, 1:2] = 0
            yield scales.search_scales, (blocks, quantizer, importance, multiples)


def _batches() -> Iterator[Case]:
    for element, columns in ((E2M1, gptq.BATCH_ON_GPU), (E4M3, 12), (INT4, 12)):
        values, errors, start, anchor, steps = _ties(5, 2, columns + 3, 40)[:, :, 3:]
        steps.abs_().add_(0.125)
        feedback = _ties(2, columns, columns, limit=1).mT
        yield (
            gptq.quantize_batch,
            (values, errors, start, anchor, steps, _ties(2, columns, 40), feedback, element),
        )


def _blocks() -> Iterator[Case]:
    # The interpreter takes a while for each step, so the longest blocks get the fewest rows.
    for quantizer, blocks, rows, may_stay in (
        (NVFP4, 3, 2, False),
        (NVFP4, 2, 2, True),
        (replace(INT4_AWQ, block=(1, 24)), 2, 1, False),
        (INT4_AWQ, 1, 1, True),
    ):
        multiples = block_gptq.SCALE_MULTIPLES[quantizer.element.bits, quantizer.scale_type or ""]
        size = quantizer.block[1] or 0
        values, errors, target = _ties(3, 2, 1 + blocks, size, rows)[:, :, 1:]
        state = values, errors, torch.ones(2, 1 + blocks, 1, rows)[:, 1:], target
        # The first matrix's rows are near their optimum, so they stay where they may.
        steps = _ties(2, blocks * size, rows) * torch.tensor([2.0**-8, 1])[:, None, None]
        pull = _ties(2, blocks * size, blocks * size + 5, limit=1)[..., 5:]
        factor = _ties(2, blocks, size, size, limit=1).triu(1)
        factor += torch.diag_embed(2.0 ** torch.randint(3, (2, blocks, size)))
        yield (
            block_gptq.requantize_blocks,
            (*state, steps, pull, factor, quantizer, multiples, may_stay),
        )


def _results(function: Callable[..., Any], arguments: tuple[Any, ...], device: str) -> list[Tensor]:
    """Call the function on copies, and return its result and its arguments, which it may change."""

    def copy(tensor: Tensor) -> Tensor:
        empty = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device
        )
        return empty.copy_(tensor) if tensor.ndim else tensor  # Scalars stay on the host.

    copies = [copy(one) if isinstance(one, Tensor) else one for one in arguments]
    return [one.cpu() for one in (function(*copies), *copies) if isinstance(one, Tensor)]


def _share(expected: Tensor, actual: Tensor) -> float:
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return 1.0
    is_equal = expected.float().isclose(actual.float(), rtol=0, atol=0, equal_nan=True)
    return float((~is_equal).float().mean())


def _rounding_interpreter() -> AbstractContextManager[Any]:
    """Make Triton's interpreter round to bfloat16 as a GPU does. It would truncate."""
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def rounded(values: Any, source: Any, target: Any, mode: Any) -> Any:
        if (source, target) != (tl.float32, tl.bfloat16):
            return convert(values, source, target, mode)
        return torch.from_numpy(np.array(values)).bfloat16().view(torch.uint16).numpy()

    return patch.object(interpreter, "_convert_float", rounded)
