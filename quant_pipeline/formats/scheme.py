"""A scheme is a pair of quantizers: one for a linear layer's weights, and one for its inputs."""

import math
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Element:
    """A grid with `2 ** mantissa` points in each octave, and evenly spaced below `min_normal`."""

    bits: int
    mantissa: int
    min_normal: float
    lowest: float
    highest: float


E4M3 = Element(bits=8, mantissa=3, min_normal=2.0**-6, lowest=-448.0, highest=448.0)
E2M1 = Element(bits=4, mantissa=1, min_normal=1.0, lowest=-6.0, highest=6.0)
INT4 = Element(bits=4, mantissa=3, min_normal=8.0, lowest=-8.0, highest=7.0)

SCALE_BITS = {None: 0, "e4m3": 8, "e8m0": 8, "half": 16, "float32": 32}


@dataclass(frozen=True)
class Quantizer:
    """value = element * its block's scale * the tensor's global scale."""

    name: str
    element: Element
    # The rows and the columns that share a block scale; None is all. An input's rows are tokens.
    block: tuple[int | None, int | None] = (None, None)
    # None where there are no block scales.
    scale_type: Literal["e4m3", "e8m0", "half", "float32"] | None = None
    global_scale: bool = False
    # Of inputs: the engine needs no calibrated scale. It always finds block scales as it runs.
    dynamic: bool = False
    symmetric: bool = True
    # Of inputs: the engine multiplies by a scale's reciprocal, which moves exact ties.
    by_reciprocal: bool = False
    # Of weights: a layout may hold AWQ's scale for each input, as `pre_quant_scale`.
    awq: bool = False
    # Of weights: a kernel keeps a row's block scales as E4M3 times one scale for the row.
    scales_in_fp8: bool = False

    @property
    def is_integer(self) -> bool:
        return self.element is INT4

    @property
    def bits(self) -> float:
        """Bits a weight. A scale for a whole row counts as nothing, as in a wide matrix."""
        shared = math.prod(size or math.inf for size in self.block)
        return self.element.bits + SCALE_BITS[self.scale_type] / shared

    @property
    def kind(self) -> "Quantizer":
        """The one of WEIGHTS that this is, apart from its block's size and zero points."""
        return next((usual for usual in WEIGHTS if usual.name == self.name), self)

    def scale_grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of a matrix's block scales."""
        down, across = self.block
        return math.ceil(rows / (down or rows or 1)), math.ceil(columns / (across or columns or 1))


FP8 = Quantizer("fp8", E4M3, global_scale=True)
FP8_ROWS = Quantizer("fp8_rows", E4M3, (1, None), "half")
FP8_BLOCKS = Quantizer("fp8_blocks", E4M3, (128, 128), "half")
NVFP4 = Quantizer("nvfp4", E2M1, (1, 16), "e4m3", global_scale=True)
NVFP4_AWQ = replace(NVFP4, name="nvfp4_awq", awq=True)
INT4_AWQ = Quantizer("int4_awq", INT4, (1, 128), "half", awq=True)
INT4_FOR_FP8 = replace(INT4_AWQ, scales_in_fp8=True)
MXFP4 = Quantizer("mxfp4", E2M1, (1, 32), "e8m0")
MXFP8 = Quantizer("mxfp8", E4M3, (1, 32), "e8m0")
# FP8 whose one scale is stored under the name of block scales, which not every engine looks for.
FP8_INV = replace(FP8, name="fp8 with a scalar weight_scale_inv")
# int4 with a byte for each code, as llm-compressor saves W4A8.
INT4_BYTES = replace(INT4_AWQ, name="unpacked int4", awq=False)
WEIGHTS = (FP8, FP8_INV, FP8_ROWS, FP8_BLOCKS, NVFP4, NVFP4_AWQ, INT4_AWQ, INT4_BYTES, MXFP4, MXFP8)
# For weights that a stranger's config describes in a way that we can't read.
UNKNOWN = Quantizer("unknown", Element(0, 0, 0, 0, 0))

# For inputs, beside the static FP8 and NVFP4.
DYNAMIC_FP8, DYNAMIC_MXFP4, DYNAMIC_MXFP8 = (replace(q, dynamic=True) for q in (FP8, MXFP4, MXFP8))
FP8_TOKENS = Quantizer("fp8_tokens", E4M3, (1, None), "float32", dynamic=True)
FP8_GROUPS = Quantizer("fp8_groups", E4M3, (1, 128), "float32", dynamic=True)


@dataclass(frozen=True)
class Scheme:
    # As users, or a checkpoint's config, call it.
    name: str
    weights: Quantizer = UNKNOWN
    # None leaves the inputs unquantized.
    inputs: Quantizer | None = None

    @property
    def is_known(self) -> bool:
        return self.weights is not UNKNOWN

    @property
    def has_input_scale(self) -> bool:
        """Whether its inputs can't be rounded without a calibrated scale."""
        return self.inputs is not None and not self.inputs.dynamic

    @property
    def has_two_weight_scales(self) -> bool:
        """Whether files hold a scale for the whole tensor, beside those of its blocks."""
        return self.weights.scale_type == "e4m3" or self.is_like(W4A8_AWQ)

    def is_like(self, other: "Scheme") -> bool:
        return (self.weights.kind, self.inputs) == (other.weights.kind, other.inputs)


# TensorRT-LLM has no dense kernel for MXFP4 inputs. It scales each whole input by its largest
# value and rounds it to FP8 (`W4A8MXFP4FP8LinearMethod` in _torch/modules/linear.py).
W4A8_MXFP4 = Scheme("W4A8_MXFP4_FP8", MXFP4, DYNAMIC_FP8)
# ModelOpt's layout has int4 with FP8 inputs only under one calibrated scale.
W4A8_AWQ = Scheme("W4A8_AWQ", INT4_AWQ, FP8)
