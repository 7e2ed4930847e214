"""Map each checkpoint tensor to its place in the model, using transformers' own loading rules."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from quant_pipeline.checkpoint.names import expert_number, in_first_expert

STACKING = (loading.MergeModulelist, loading.Concatenate)
# What each expert's matrices are called once a 3-D tensor has been split.
EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj")}
# Where transformers saves a tensor under another name than the published one, which is the only one
# that servers know. For Kimi, it undoes in the decoder a renaming that was meant for the encoder.
_PUBLISHED = {
    "kimi_k25": [(r"language_model\.model\.blocks\.", "language_model.model.layers.")],
    "deepseek_v4": [(r"^model\.", ""), (r"^embed_tokens\.", "embed.")],
}
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.([^.]+)\.weight")


@dataclass(frozen=True)
class ParameterView:
    """A whole parameter, or one of `parts` equal row slices of its matrices or of one expert's."""

    parameter: str
    expert: int | None = None
    part: int = 0
    parts: int = 1
    # The parameter holds its experts as [inputs, outputs].
    transposed: bool = False
    # The checkpoint may store the experts transposed, which only their shape reveals.
    flips: bool = False

    def view(self, parameter: Tensor) -> Tensor:
        matrix = parameter if self.expert is None else parameter[self.expert]
        matrix = matrix.T if self.transposed else matrix
        return matrix if self.parts == 1 else matrix.chunk(self.parts, -2)[self.part]

    def inside(self, stored: "ParameterView") -> "ParameterView":
        """Return this view of a parameter as a view of the `stored` tensor that holds its rows."""
        return self if stored.parts == 1 else replace(self, part=0, parts=1)

    def oriented(self, stored: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Return a stored tensor, transposed if needed to match the parameter's `shape`."""
        return stored.mT if self.flips and stored.shape != shape else stored


@dataclass(frozen=True)
class Conversion:
    """Stored tensors that transformers rearranges into parameters. They stay unquantized."""

    rule: Any = field(repr=False)
    first: str
    parameters: list[str]
    # Maps each stored tensor's name to the pattern of the rule that it matched.
    sources: dict[str, str]


class Placement:
    def __init__(self, model: Any) -> None:
        self.model, self.state = model, model.state_dict()
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._rule_of = {p: rule for rule in self._converters for p in rule.source_patterns}

    def place(self, names: Iterable[str]) -> tuple[dict[str, ParameterView], list[Conversion]]:
        """Sort tensor names into views and conversions. A name in neither is never loaded."""
        views: dict[str, ParameterView] = {}
        conversions: dict[str, Conversion] = {}
        for name in names:
            if view := self._like_first_expert(name, views):
                views[name] = view
                continue
            parameter, pattern = self._renamed(name)
            if parameter not in self.state or pattern is None:
                if target := next((n for n in (parameter, name) if n in self.state), None):
                    views[name] = ParameterView(target)
                elif view := self._split_expert(name):
                    views[name] = view
            elif view := self._converted(name, parameter, pattern):
                views[name] = view
            else:
                rule = self._rule_of[pattern]
                targets = [
                    parameter.replace(rule.target_patterns[0], t) for t in rule.target_patterns
                ]
                new = Conversion(rule, parameter, targets, {})
                conversions.setdefault(parameter, new).sources[name] = pattern
        return views, [*conversions.values()]

    def loads(self, name: str) -> bool:
        """Whether `from_pretrained` would load a tensor with this name."""
        return self._renamed(name)[0] in self.state

    def split(self, stacked: str, view: ParameterView) -> dict[str, ParameterView]:
        """Return a view of each expert's linear layers in a 3-D tensor, by their exported names."""
        parameter = view.parameter
        path, _, leaf = parameter.rpartition(".")
        if ".experts." in stacked:
            prefix = stacked.rpartition(".experts.")[0] + ".experts"
        else:  # In the files, Granite's `input_linear` and Step's `up_proj` are modules.
            prefix = stacked.removesuffix(".weight").rpartition(".")[0] + ".experts"
        experts = self.model.get_submodule(path)
        # If gate and up rows are interleaved, engines treat the two as one matrix.
        is_split = getattr(experts, "is_concatenated", True)
        parts = EXPERT_PARTS.get(leaf, (leaf,)) if is_split else (leaf,)
        return {
            f"{prefix}.{expert}.{name}": ParameterView(
                parameter, expert, part, len(parts), _is_transposed(experts)
            )
            for expert in range(len(self.state[parameter]))
            for part, name in enumerate(parts)
            if view.parts == 1 or part == view.part
        }

    def _like_first_expert(
        self, name: str, views: dict[str, ParameterView]
    ) -> ParameterView | None:
        """Place an expert's matrix beside the first expert's, without applying the rules again."""
        first, expert = views.get(in_first_expert(name)), expert_number(name)
        if not first or first.expert != 0 or not expert:
            return None
        if expert >= self.state[first.parameter].shape[0]:
            return None
        return ParameterView(first.parameter, expert, first.part, first.parts, first.transposed)

    def _renamed(self, name: str) -> tuple[str, str | None]:
        prefix = self.model.base_model_prefix
        return loading.rename_source_key(
            name, self._renamings, self._converters, prefix, self.state
        )

    def _converted(self, name: str, parameter: str, pattern: str) -> ParameterView | None:
        """Express a conversion as a view, or return None if no view can express it."""
        rule, dimensions = self._rule_of[pattern], self.state[parameter].ndim
        (first, *_), patterns = rule.operations, rule.source_patterns
        part, parts = patterns.index(pattern), len(patterns)
        expert = re.search(r"\.(\d+)\.[^.]+\.weight$", name)
        if expert and dimensions == 3 and all(isinstance(op, STACKING) for op in rule.operations):
            return ParameterView(parameter, int(expert[1]), part, parts)
        if len(rule.operations) > 1:
            return None
        if isinstance(first, loading.Transpose) and first.check_dims and dimensions == 3:
            return ParameterView(parameter, flips=True)
        joins_rows = isinstance(first, loading.Concatenate) and first.dim == dimensions - 2 >= 0
        return ParameterView(parameter, None, part, parts) if joins_rows and parts == 2 else None

    def _split_expert(self, name: str) -> ParameterView | None:
        """Place a single expert's matrix, for exports whose experts transformers can't restack."""
        if not (match := _ONE_EXPERT.fullmatch(name)):
            return None
        wholes = [leaf for leaf, parts in EXPERT_PARTS.items() if match[3] in parts]
        stacks = [f"{match[1]}.{leaf}" for leaf in (*wholes, match[3])]
        for stack in (*stacks, f"{match[1].removesuffix('.experts')}.{match[3]}.weight"):
            parameter = self._renamed(stack)[0]
            if parameter in self.state and self.state[parameter].ndim == 3:
                return self.split(name, ParameterView(parameter)).get(name.removesuffix(".weight"))
        return None


def saved_names(model: Any, parameters: dict[str, Tensor]) -> list[str]:
    """Return the names that the model's published files give to `parameters`."""
    meta = {name: tensor.to("meta") for name, tensor in parameters.items()}
    names = list(loading.revert_weight_conversion(model, meta))
    for saved, published in _PUBLISHED.get(model.config.model_type, ()):
        names = [re.sub(saved, published, name) for name in names]
    return names


def _is_transposed(experts: nn.Module) -> bool:
    """Whether experts are stored as [inputs, outputs].

    Llama 4's class doesn't declare it, so compare shapes: the down projection's input is half as
    wide as the output of `gate_up_proj`.
    """
    first, last = (getattr(experts, name, None) for name in ("gate_up_proj", "down_proj"))
    if first is None or last is None:
        return bool(getattr(experts, "is_transposed", False))
    return first.shape[1:] == (last.shape[2], 2 * last.shape[1])
