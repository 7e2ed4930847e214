"""Parse the configs of GPTQ's and AWQ's layouts, and of AutoRound's, which packs in one of them."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from quant_pipeline.checkpoint.config import Config

GPTQ, AWQ, AUTO_ROUND = "gptq", "awq", "auto-round"
INTEGER_METHODS = (GPTQ, AWQ, AUTO_ROUND)
# The name of each part of a linear layer's weight, in all three.
INTEGER_PARTS = {"codes": "qweight", "scales": "scales", "zeros": "qzeros", "groups": "g_idx"}


@dataclass(frozen=True)
class IntegerWeights:
    """How one linear layer is stored: weight = (code - zero point) * scale."""

    # GPTQ packs a word with consecutive inputs, and AWQ with interleaved outputs.
    layout: str
    bits: int
    # None means one group for each output channel.
    group_size: int | None
    symmetric: bool
    act_order: bool
    # What to add to the stored zero points. GPTQ's first format stores each one minus 1.
    zero_offset: int
    # The name of a variant that we can't read, such as Marlin's packing or 3 bits.
    unreadable: str | None


class IntegerConfig:
    def __init__(self, config: Config) -> None:
        self._config, method = config, str(config["quant_method"]).lower().replace("_", "-")
        self.layout, self._zero_offset, self._variant = _packing(method, config)
        # AutoRound lists exact names, which may be every expert's.
        self._by_name: Config = config.get("extra_config") or {}
        self._rules = [*_rules(config)]

    def weights(self, names: Sequence[str] = ()) -> IntegerWeights | None:
        """Describe the layer with these names, or return None if a rule leaves it unquantized."""
        exact = [self._by_name[name] for name in names if name in self._by_name]
        matched = (changes for matches, changes in self._rules if any(map(matches, names)))
        return self._with(exact[0] if exact else next(matched, {}))

    def all_weights(self) -> list[IntegerWeights]:
        """Describe the default, and each other way in which a rule says that layers are stored."""
        changes = [{}, *self._by_name.values(), *(changes for _, changes in self._rules)]
        return [weights for weights in dict.fromkeys(map(self._with, changes)) if weights]

    def _with(self, changes: Config) -> IntegerWeights | None:
        settings = {**self._config, **changes}
        bits = int(settings.get("bits") or settings["w_bit"])
        if bits >= 16:
            return None
        size = settings.get("group_size") or settings.get("q_group_size") or -1
        unreadable = self._variant
        if bits not in (4, 8) or not isinstance(size, int):
            unreadable = f"{bits} bits in groups of {size}"
        if "int" not in settings.get("data_type", "int") or (settings.get("act_bits") or 16) < 16:
            unreadable = f"{settings.get('data_type')} with {settings.get('act_bits')}-bit inputs"
        grouped = isinstance(size, int) and size > 0
        return IntegerWeights(
            self.layout,
            bits,
            size if grouped else None,
            bool(settings.get("sym", self.layout == GPTQ or settings.get("zero_point") is False)),
            bool(settings.get("desc_act")) and grouped,
            self._zero_offset,
            unreadable,
        )


def packing_format(config: Config) -> str:
    """Return AutoRound's name for its packing, which older versions called the backend."""
    named = config.get("packing_format") or config.get("backend") or "auto"
    return "auto_round:auto_gptq" if named == "auto" else str(named)


def _packing(method: str, config: Config) -> tuple[str, int, str | None]:
    """Return the layout, the offset of its zero points, and the name of an unknown variant."""
    if method == AUTO_ROUND:
        packing = packing_format(config)
        is_first_format = "gptq" in packing and "gptqmodel" not in packing
        return AWQ if "awq" in packing else GPTQ, int(is_first_format), None
    keys = ("version", "format") if method == AWQ else ("checkpoint_format", "format")
    variant = next((str(config[key]).lower() for key in keys if config.get(key)), None)
    variant = "marlin" if config.get("is_marlin_format") else variant
    known = (None, "gemm") if method == AWQ else (None, "gptq", "gptq_v2")
    unknown = None if variant in known else f"the {variant} packing"
    return method, int(method == GPTQ and variant != "gptq_v2"), unknown


def _rules(config: Config) -> Iterator[tuple[Callable[[str], Any], Config]]:
    """Yield each per-layer rule in order: a test of a layer's name, and the settings it changes."""
    for pattern, changes in (config.get("dynamic") or {}).items():
        expression = re.compile(re.sub(r"^[-+]:", "", pattern))
        yield expression.match, {"bits": 16} if pattern.startswith("-:") else changes
    for pattern, changes in (config.get("extra_config") or {}).items():
        if re.search(r"[*+?^$()\[\]{}|\\]", pattern):
            yield re.compile(pattern).search, changes
