"""What a quantization config declares, in terms that all layouts share."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from quant_pipeline.checkpoint.integer_config import IntegerConfig
from quant_pipeline.formats.scheme import Quantizer, Scheme

FLOATS = ("BF16", "F16", "F32")
# A per-tensor scale may be stored in any of these shapes.
SCALAR = ((), (1,), (1, 1))
# The names that layouts give to the scales that multiply a layer's codes.
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "scales")
# The names that layouts give to packed codes, in place of `weight`.
PACKED_CODES = ("weight_packed", "qweight")

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Expected:
    """The dtypes and shapes that one tensor of a quantized linear layer may have."""

    dtypes: tuple[str, ...]
    shapes: tuple[Shape, ...]
    required: bool = True


@dataclass(frozen=True)
class Rotation:
    """A transform that the engine must apply at run time."""

    applies_to: Callable[[str], bool]
    # Inputs are rotated by Hadamard blocks of this size; None is the whole width.
    size: int | None
    # False for a transform that we can't apply: random, learned, or not on a layer's input.
    known: bool


@dataclass(frozen=True)
class Declaration:
    """A parsed quantization config."""

    layout: str
    # Given all the names of a linear layer, returns its scheme, ignoring the exclusion list.
    scheme_for: Callable[[Sequence[str]], Scheme | None]
    schemes: tuple[Scheme, ...]
    excluded: tuple[str, ...]
    # The KV cache's format: "fp8", the label of an unknown format, or None if it is unquantized.
    kv_cache: str | None
    rotations: tuple[Rotation, ...] = ()
    # Messages about where the config contradicts itself, keyed by the finding's subject.
    contradictions: dict[str, str] = field(default_factory=dict)
    # For GPTQ's and AWQ's layouts, how each layer is packed.
    integers: IntegerConfig | None = None


def patterns(listed: Any) -> tuple[str, ...]:
    """Validate a config's list of module names and patterns, and return it as a tuple."""
    if not isinstance(listed or [], list) or not all(isinstance(p, str) for p in listed or []):
        raise TypeError(f"{str(listed)[:80]} is not a list of names")
    for pattern in listed or []:
        if pattern.startswith("re:"):
            re.compile(pattern[3:])
    return tuple(listed or [])


def expected_weight_scale(weights: Quantizer, rows: int, columns: int) -> Expected:
    if weights.scale_type is None:
        return Expected(FLOATS, SCALAR)
    down, across = grid = weights.scale_grid(rows, columns)
    if weights.scale_type in ("e4m3", "e8m0"):
        return Expected(("F8_E4M3" if weights.scale_type == "e4m3" else "U8",), (grid,))
    # ModelOpt stores per-channel scales with one axis, and block scales with four.
    other = (down,) if weights.block[1] is None else (down, 1, across, 1)
    return Expected(FLOATS, (grid, other))
