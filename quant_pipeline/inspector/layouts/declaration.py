"""What a quantization config declares, in terms that all layouts share."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from quant_pipeline.formats.scheme import Quantizer, Scheme

FLOATS = ("BF16", "F16", "F32")
# A scale for a whole tensor comes in any of these shapes.
SCALAR = ((), (1,), (1, 1))
# What the layouts call the scales that multiply a linear's codes.
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Expected:
    """One tensor of a quantized linear."""

    dtypes: tuple[str, ...]
    shapes: tuple[Shape, ...]
    required: bool = True


@dataclass(frozen=True)
class Rotation:
    """A transform that the engine must apply at run time."""

    applies_to: Callable[[str], bool]
    # Inputs are rotated by Hadamard blocks of this size; None is the whole width.
    size: int | None
    # False for any other transform: random, learned, or not on a linear's input.
    known: bool


@dataclass(frozen=True)
class Declaration:
    """What a quantization config says."""

    layout: str
    # The scheme of the linear that has one of these names, exclusions aside.
    scheme_for: Callable[[Sequence[str]], Scheme | None]
    schemes: tuple[Scheme, ...]
    excluded: tuple[str, ...]
    # "fp8", another label, or None.
    cache: str | None
    rotations: tuple[Rotation, ...] = ()
    # Where the config contradicts itself, by subject.
    contradictions: dict[str, str] = field(default_factory=dict)


def patterns(listed: Any) -> tuple[str, ...]:
    """A config's list of module names and patterns, or an error that says what else it is."""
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
    # ModelOpt leaves out the second axis of row scales, and spreads block scales over four.
    other = (down,) if weights.block[1] is None else (down, 1, across, 1)
    return Expected(FLOATS, (grid, other))
