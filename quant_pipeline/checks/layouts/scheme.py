"""How a linear layer is stored, in terms that both layouts share."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

FLOATS = ("BF16", "F16", "F32")
# A scale for a whole tensor comes in any of these shapes.
SCALAR = ((), (1,), (1, 1))

Shape = tuple[int, ...]
Activations = Literal["fp8_static", "fp8_dynamic", "nvfp4", "mxfp4", "mxfp8"]


@dataclass(frozen=True)
class Expected:
    """One tensor of a quantized linear."""

    dtypes: tuple[str, ...]
    shapes: tuple[Shape, ...]
    required: bool = True


@dataclass(frozen=True)
class Scheme:
    # How the config spells it.
    label: str
    # None for a scheme that these checks don't know.
    format: str | None = None
    # The rows and the columns that share a weight scale; None is all of them.
    block: tuple[int | None, int | None] = (None, None)
    activations: Activations | None = None
    symmetric: bool = True
    # Its name in the engines' contracts, where they tell it apart from its format.
    variant: str | None = None

    @property
    def name(self) -> str:
        return self.variant or self.format or self.label

    @property
    def is_mx(self) -> bool:
        return self.format in ("mxfp4", "mxfp8")

    def scale_grid(self, rows: int, columns: int) -> tuple[int, int]:
        down, across = self.block
        return math.ceil(rows / (down or rows or 1)), math.ceil(columns / (across or columns or 1))

    def weight_scale(self, rows: int, columns: int) -> Expected:
        if self.block == (None, None):
            return Expected(FLOATS, SCALAR)
        down, across = grid = self.scale_grid(rows, columns)
        if self.format == "nvfp4":
            return Expected(("F8_E4M3",), (grid,))
        if self.is_mx:
            return Expected(("U8",), (grid,))
        # ModelOpt leaves out the second axis of row scales, and spreads block scales over four.
        other = (down,) if self.block[1] is None else (down, 1, across, 1)
        return Expected(FLOATS, (grid, other))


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
