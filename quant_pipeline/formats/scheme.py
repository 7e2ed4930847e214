"""A scheme is a pair of quantizers, for a linear layer's weights and for its activations."""

import math
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Element:
    """A number type with `2 ** mantissa` values per octave, evenly spaced below `min_normal`."""

    bits: int
    mantissa: int
    min_normal: float
    lowest: float
    highest: float

    @property
    def half_range(self) -> float:
        return (self.highest - self.lowest) / 2

    @property
    def top_octave(self) -> float:
        """Return the largest power of two that the type holds."""
        return 2.0 ** (int(self.highest).bit_length() - 1)


E4M3 = Element(bits=8, mantissa=3, min_normal=2.0**-6, lowest=-448.0, highest=448.0)
E2M1 = Element(bits=4, mantissa=1, min_normal=1.0, lowest=-6.0, highest=6.0)
INT4 = Element(bits=4, mantissa=3, min_normal=8.0, lowest=-8.0, highest=7.0)
INT8 = Element(bits=8, mantissa=7, min_normal=128.0, lowest=-128.0, highest=127.0)

SCALE_BITS = {None: 0, "e4m3": 8, "e8m0": 8, "half": 16, "float32": 32}
# Keeps the scale of an all-zero block positive, in every type that a scale is stored in.
SMALLEST_SCALE = {"e4m3": 2.0**-9, "e8m0": 2.0**-100, "half": 2.0**-17, "float32": 2.0**-100}


@dataclass(frozen=True)
class Quantizer:
    """Describes a quantized tensor: value = element * block scale * global scale."""

    name: str
    element: Element
    # The number of rows and columns that share a block scale, where None means all of them. For
    # activations, a row is a token.
    block: tuple[int | None, int | None] = (None, None)
    # None where there are no block scales.
    scale_type: Literal["e4m3", "e8m0", "half", "float32"] | None = None
    global_scale: bool = False
    # Activations only: the engine needs no calibrated input scale. Block scales of activations are
    # always computed at run time.
    dynamic: bool = False
    symmetric: bool = True
    # Activations only: the engine multiplies by the scale's reciprocal, which changes exact ties.
    by_reciprocal: bool = False
    # Weights only: a layout may store AWQ's per-channel scales, as `pre_quant_scale`.
    awq: bool = False
    # Weights only: the kernel holds block scales as E4M3 values times one scale per row.
    scales_in_fp8: bool = False
    # Weights only: a `g_idx` tensor says which group each column is in.
    act_order: bool = False

    @property
    def is_integer(self) -> bool:
        return self.element in (INT4, INT8)

    @property
    def bits(self) -> float:
        """Return the bits per weight. Per-row scales are negligible and are not counted."""
        shared = math.prod(size or math.inf for size in self.block)
        return self.element.bits + SCALE_BITS[self.scale_type] / shared

    @property
    def kind(self) -> "Quantizer":
        """Return the entry of WEIGHTS that matches, ignoring block size and zero points."""
        return next((usual for usual in WEIGHTS if usual.name == self.name), self)

    def scale_grid(self, rows: int, columns: int) -> tuple[int, int]:
        """Return the shape of a matrix's block scales."""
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
# Per-tensor FP8 with its scale stored under the name of block scales, which some engines miss.
FP8_INV = replace(FP8, name="fp8 with a scalar weight_scale_inv")
# int4 with a byte for each code, as llm-compressor saves W4A8.
INT4_BYTES = replace(INT4_AWQ, name="unpacked int4", awq=False)
# int8 is only read: four codes to a word for W8A16, and a byte for each for W8A8.
INT8_PACKED = Quantizer("int8", INT8, (1, 128), "half")
INT8_BYTES = Quantizer("unpacked int8", INT8, (1, None), "half")
WEIGHTS = (
    *(FP8, FP8_INV, FP8_ROWS, FP8_BLOCKS, NVFP4, NVFP4_AWQ, INT4_AWQ, INT4_BYTES, MXFP4, MXFP8),
    *(INT8_PACKED, INT8_BYTES),
)
# Stands for weights whose description in a third-party config we can't interpret.
UNKNOWN = Quantizer("unknown", Element(0, 0, 0, 0, 0))

# Activation quantizers, in addition to the static FP8 and NVFP4 above.
DYNAMIC_FP8, DYNAMIC_MXFP4, DYNAMIC_MXFP8 = (replace(q, dynamic=True) for q in (FP8, MXFP4, MXFP8))
FP8_TOKENS = Quantizer("fp8_tokens", E4M3, (1, None), "float32", dynamic=True)
FP8_GROUPS = Quantizer("fp8_groups", E4M3, (1, 128), "float32", dynamic=True)
INT8_TOKENS = Quantizer("int8_tokens", INT8, (1, None), "float32", dynamic=True)
STATIC_INT8 = Quantizer("static int8", INT8, global_scale=True)


@dataclass(frozen=True)
class Scheme:
    # The name that users, or a checkpoint's config, give the scheme.
    name: str
    weights: Quantizer = UNKNOWN
    # The activation quantizer. None leaves the activations unquantized.
    inputs: Quantizer | None = None

    @property
    def is_known(self) -> bool:
        return self.weights is not UNKNOWN

    @property
    def has_input_scale(self) -> bool:
        """Whether activation quantization needs a calibrated input scale."""
        return self.inputs is not None and not self.inputs.dynamic

    @property
    def has_two_weight_scales(self) -> bool:
        """Whether checkpoints store a per-tensor weight scale as well as block scales."""
        return self.weights.scale_type == "e4m3" or self.is_like(W4A8_AWQ)

    def is_like(self, other: "Scheme") -> bool:
        return (self.weights.kind, self.inputs) == (other.weights.kind, other.inputs)


# TensorRT-LLM has no dense kernel for MXFP4 activations. It quantizes them to FP8 with a dynamic
# per-tensor scale (`W4A8MXFP4FP8LinearMethod` in _torch/modules/linear.py).
W4A8_MXFP4 = Scheme("W4A8_MXFP4_FP8", MXFP4, DYNAMIC_FP8)
# ModelOpt's layout supports int4 weights with FP8 activations only with a static input scale.
W4A8_AWQ = Scheme("W4A8_AWQ", INT4_AWQ, FP8)
