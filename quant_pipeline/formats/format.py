"""What a format is: an element grid, and the scales that stretch it."""

from dataclasses import dataclass
from typing import Literal

# Stands where a format's name would, for a layer that keeps the source model's dtype.
SOURCE = "source"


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


@dataclass(frozen=True)
class Names:
    """What others call a format."""

    # compressed-tensors' preset, and its way of packing.
    preset: str
    packing: str
    modelopt: str
    # The format that it is stored as, and whose rules the engines apply to it.
    variant_of: str | None = None


@dataclass(frozen=True)
class Format:
    name: str
    element: Element
    # Inputs that share a block scale, and the type that the scale is stored in.
    block: int | None
    block_scale: Literal["e4m3", "e8m0", "half"] | None
    has_tensor_scale: bool
    activations: Literal["static", "blocks"] | None
    wider: str
    names: Names

    @property
    def bits(self) -> float:
        """Bits a weight, block scales included."""
        if self.block is None:
            return self.element.bits
        return self.element.bits + (16 if self.block_scale == "half" else 8) / self.block

    @property
    def served_as(self) -> str:
        return self.names.variant_of or self.name

    @property
    def is_integer(self) -> bool:
        return self.element is INT4

    @property
    def has_input_scale(self) -> bool:
        return self.activations is not None and self.has_tensor_scale
