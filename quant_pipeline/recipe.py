"""What calibration is asked to do, once a request has met a model and its engines."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from quant_pipeline.formats import FORMATS, SOURCE, Format, with_group


@dataclass(frozen=True)
class Recipe:
    """Its fields are hashed into artifact keys, so renaming one orphans stored calibrations."""

    format: str
    method: str
    # Checkpoint names of the linear layers to quantize. Fused groups are in or out as a whole.
    linears: tuple[str, ...]
    # With a budget: the format that a group may be widened to, or "source".
    wider: str | None = None
    int4_group: int = 128
    rotate: int | None = None
    kv_cache: bool = False

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), linears=tuple(fields["linears"]))

    def scheme(self, format: str) -> Format:
        """One of its formats, with this model's group size."""
        return with_group(FORMATS[format], self.int4_group)

    def schemes(self, plan: Mapping[str, str]) -> dict[str, Format]:
        """The format of each linear that the plan quantizes."""
        formats = {name: self.scheme(name) for name in {*plan.values()} - {SOURCE}}
        return {linear: formats[name] for linear, name in plan.items() if name != SOURCE}
