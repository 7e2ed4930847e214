"""The quantization spec: what calibration must do for a request, a model and its engines."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from quant_pipeline.formats import FORMATS, SOURCE, Format, with_group
from quant_pipeline.formats.folding import former_equivalent, formerly_folded


@dataclass(frozen=True)
class QuantSpec:
    """What calibration is told to do.

    The field names are stored and hashed into cache keys, so renaming one orphans stored work.
    """

    format: str
    method: str
    # Checkpoint names of the linear layers to quantize. Fused groups are in or out as a whole.
    linears: tuple[str, ...]
    # With a budget: the higher-precision format that the search may give a group, or "source".
    wider: str | None = None
    int4_group: int = 128
    rotate: int | None = None
    kv_cache: bool = False
    # The formats that --layer gave to some of `linears`. The search does not change these.
    pinned: Mapping[str, str] = field(default_factory=dict, hash=False)
    # The output head's format, if it is quantized.
    head: str | None = None
    # Whether no calibration data is needed, so that weights are quantized without running the
    # model.
    data_free: bool = False
    # Whether smoothing scales are folded into the norms and weights, which breaks adapters.
    fold: bool = False
    # Whether the search must give a layer's shared experts the format of its routed experts.
    ties_experts: bool = False
    # The format of each quantized linear layer of the first MTP layer, by its path in that layer.
    # The routed experts have one path, such as `mlp.experts`.
    mtp: Mapping[str, str] = field(default_factory=dict, hash=False)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        spec = replace(cls(**fields), linears=tuple(fields["linears"]))
        if "fold" in fields:
            return spec
        return replace(spec, fold=formerly_folded(spec.method, spec.calibrated_formats))

    def as_json(self) -> dict[str, Any]:
        """Return the stored form, omitting unused optional fields so that old cache keys still
        match.

        `fold` is omitted only if a calibration that was stored without it has the same weights.
        """
        optional = ("pinned", "head", "data_free", "ties_experts", "mtp")
        fields = {key: value for key, value in asdict(self).items() if value or key not in optional}
        if self.fold == former_equivalent(self.method, self.calibrated_formats):
            del fields["fold"]
        return fields

    @property
    def searched(self) -> list[str]:
        """The linear layers that the search may move to the higher-precision format."""
        return [name for name in self.linears if name not in self.pinned]

    def plan(self, format: str | None = None) -> dict[str, str]:
        """Return each linear layer's format. Unpinned ones get `format`, or the base format."""
        return {name: self.pinned.get(name, format or self.format) for name in self.linears}

    @property
    def formats(self) -> set[str]:
        """The formats of the decoder and the head, before any search."""
        return {*self.plan().values(), *filter(None, [self.head])}

    @property
    def all_formats(self) -> set[str]:
        """The formats that the checkpoint holds before any search, with the MTP layer's."""
        return self.formats | {*self.mtp.values()}

    @property
    def calibrated_formats(self) -> set[str]:
        """The formats of the decoder's linear layers, or none if calibration is data-free."""
        return set() if self.data_free else {*self.plan().values()}

    def scheme(self, format: str) -> Format:
        """Return the named format, with this model's int4 group size."""
        return with_group(FORMATS[format], self.int4_group)

    def schemes(self, plan: Mapping[str, str]) -> dict[str, Format]:
        """Return the format of each linear layer that the plan quantizes."""
        formats = {name: self.scheme(name) for name in {*plan.values()} - {SOURCE}}
        return {linear: formats[name] for linear, name in plan.items() if name != SOURCE}
