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
class ParameterView:
    """A whole parameter, or one of `parts` equal runs of rows in one expert's matrix."""

    parameter: str
    expert: int | None = None
    part: int = 0
    parts: int = 1

    def view(self, parameter: Tensor) -> Tensor:
        if self.expert is None:
            return parameter
        return parameter[self.expert].chunk(self.parts)[self.part]


def find_views(model: Any, names: list[str] | None) -> dict[str, ParameterView]:
    """Follow transformers' own loading rules. Without names, assume the ones it would save."""
    state = model.state_dict()
    if names is None:
        names = saved_names(model, state)
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    views = {}
    for name in names:
        parameter, pattern = loading.rename_source_key(
            name, renamings, converters, model.base_model_prefix, state
        )
        if parameter in state and pattern is not None:
            views[name] = _expert_view(name, parameter, pattern, by_pattern[pattern])
        elif parameter in state or name in state:
            views[name] = ParameterView(parameter if parameter in state else name)
    return views


def saved_names(model: Any, parameters: dict[str, Tensor]) -> list[str]:
    meta = {name: tensor.to("meta") for name, tensor in parameters.items()}
    return list(loading.revert_weight_conversion(model, meta))


def _expert_view(name: str, parameter: str, pattern: str, rule: Any) -> ParameterView:
    expert = re.search(r"\.(\d+)\.[^.]+\.weight$", name)
    if expert is None or not all(isinstance(step, STACKING) for step in rule.operations):
        raise Refusal(
            f"transformers rearranges {name} as it loads it, so quantized codes for it "
            "would not be read back in place.",
            "This architecture can't be quantized from these files.",
        )
    patterns = rule.source_patterns
    return ParameterView(parameter, int(expert[1]), patterns.index(pattern), len(patterns))
