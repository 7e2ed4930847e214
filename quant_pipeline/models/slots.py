"""Where each tensor of a checkpoint goes in transformers' model."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from quant_pipeline.errors import Refusal

STACKING = (loading.MergeModulelist, loading.Concatenate)


@dataclass(frozen=True)
class Slot:
    """A whole parameter, or one of `parts` equal runs of rows in one expert's matrix."""

    parameter: str
    expert: int | None = None
    part: int = 0
    parts: int = 1

    def view(self, parameter: Tensor) -> Tensor:
        if self.expert is None:
            return parameter
        return parameter[self.expert].chunk(self.parts)[self.part]


def find_slots(model: Any, names: list[str] | None) -> dict[str, Slot]:
    """Follow transformers' own loading rules. Without names, assume the ones it would save."""
    state = model.state_dict()
    if names is None:
        meta = {name: tensor.to("meta") for name, tensor in state.items()}
        names = list(loading.revert_weight_conversion(model, meta))
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    slots = {}
    for name in names:
        parameter, pattern = loading.rename_source_key(
            name, renamings, converters, model.base_model_prefix, state
        )
        if parameter in state and pattern is not None:
            slots[name] = _expert_slot(name, parameter, pattern, by_pattern[pattern])
        elif parameter in state or name in state:
            slots[name] = Slot(parameter if parameter in state else name)
    return slots


def _expert_slot(name: str, parameter: str, pattern: str, rule: Any) -> Slot:
    expert = re.search(r"\.(\d+)\.[^.]+\.weight$", name)
    if expert is None or not all(isinstance(step, STACKING) for step in rule.operations):
        raise Refusal(
            f"transformers rearranges {name} as it loads it, so quantized codes for it "
            "would not be read back in place.",
            "This architecture can't be quantized from these files.",
        )
    patterns = rule.source_patterns
    return Slot(parameter, int(expert[1]), patterns.index(pattern), len(patterns))
