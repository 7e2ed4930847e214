"""What calibration is asked to do, once a request has met a model and its engines."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from quant_pipeline.formats import FORMATS, SOURCE, Format, with_group
from quant_pipeline.formats.folding import former_equivalent, formerly_folded


@dataclass(frozen=True)
class QuantSpec:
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
    # The formats that --layer gave to some of `linears`. The search leaves these alone.
    pinned: Mapping[str, str] = field(default_factory=dict, hash=False)
    # The output head's format, if it is quantized.
    head: str | None = None
    # Nothing in it needs text, so the weights are rounded without running the model.
    data_free: bool = False
    # Whether smoothing scales are folded into the norms and weights, which breaks adapters.
    fold: bool = False

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        spec = replace(cls(**fields), linears=tuple(fields["linears"]))
        if "fold" in fields:
            return spec
        return replace(spec, fold=formerly_folded(spec.method, spec.calibrated_formats))

    def as_json(self) -> dict[str, Any]:
        """Fields that a recipe doesn't need are left out, so that its key is as it always was.

        `fold` is left out only if a calibration that was stored without it has the same weights.
        """
        optional = ("pinned", "head", "data_free")
        fields = {key: value for key, value in asdict(self).items() if value or key not in optional}
        if self.fold == former_equivalent(self.method, self.calibrated_formats):
            del fields["fold"]
        return fields

    @property
    def searched(self) -> list[str]:
        """The linears that a budget may widen."""
        return [name for name in self.linears if name not in self.pinned]

    def plan(self, format: str | None = None) -> dict[str, str]:
        """Each linear's format, with all that aren't pinned in this one, or in the recipe's."""
        return {name: self.pinned.get(name, format or self.format) for name in self.linears}

    @property
    def formats(self) -> set[str]:
        """Those that the checkpoint holds, before any search."""
        return {*self.plan().values(), *filter(None, [self.head])}

    @property
    def calibrated_formats(self) -> set[str]:
        """The formats of the decoder's linear layers, if they are calibrated on text."""
        return set() if self.data_free else {*self.plan().values()}

    def scheme(self, format: str) -> Format:
        """One of its formats, with this model's group size."""
        return with_group(FORMATS[format], self.int4_group)

    def schemes(self, plan: Mapping[str, str]) -> dict[str, Format]:
        """The format of each linear that the plan quantizes."""
        formats = {name: self.scheme(name) for name in {*plan.values()} - {SOURCE}}
        return {linear: formats[name] for linear, name in plan.items() if name != SOURCE}
