"""Describe a layer's routed experts in the one form that every architecture's can be run in.

An expert computes `second(activation(first(x)))`, as in transformers' experts interface. Its first
product is the gate and up projections together, or only the up projection if there is no gate.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from quant_pipeline.models.inventory import Linear
from quant_pipeline.models.parameter_views import ParameterView

# The linear layers that one product computes: a single one, or an expert's gate and up projections.
FusedLinears = tuple[Linear, ...]
# Takes the tokens, each token's chosen experts and their weights, and returns the weighted sum.
ExpertsForward = Callable[[Tensor, Tensor, Tensor], Tensor]
FIRST, SECOND = 0, 1


@dataclass(frozen=True)
class RoutedExperts:
    # The name of the module in the whole model.
    name: str
    module: Any
    # The module that holds the router and calls the experts.
    block: Any
    # The linear layers of each expert's FIRST and SECOND product.
    products: tuple[list[FusedLinears], list[FusedLinears]]
    # The names of the 3-D parameters that hold the experts' weights.
    stacks: list[str]
    dtype: torch.dtype

    @property
    def count(self) -> int:
        """The number of experts that compute anything. LongCat's others return their input."""
        return len(self.products[SECOND])

    @property
    def width(self) -> int:
        return self.products[FIRST][0][0].columns

    @cached_property
    def size(self) -> int:
        """The number of weights in one expert."""
        return sum(linear.rows * linear.columns for linear in self.linears([0]))

    @cached_property
    def names(self) -> set[str]:
        """The names of the linear layers that tokens can be routed to."""
        return {linear.name for linear in self.linears(range(self.count))}

    @property
    def scales_inputs(self) -> bool:
        """Whether the router's weights multiply the experts' inputs, and not their outputs."""
        return type(self.module).__name__ == "Llama4TextExperts"

    @property
    def rows_per_token(self) -> int:
        return self.block.top_k if self.scales_inputs else 1

    def linears(self, experts: range | list[int]) -> list[Linear]:
        return [linear for e in experts for product in self.products for linear in product[e]]

    def bias_name(self, product: int) -> str:
        return f"{self.stacks[-product]}_bias"

    def activate(self, x: Tensor) -> Tensor:
        """Turn the first product's output into the second's input."""
        if x.shape[-1] == self.products[SECOND][0][0].columns:
            return self.module.act_fn(x)
        if hasattr(self.module, "_apply_gate"):
            return self.module._apply_gate(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
        gate, up = x.chunk(2, -1)
        return self.module.act_fn(gate) * up

    def with_identity(self, y: Tensor, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Add the output of any chosen experts that have no weights."""
        if not hasattr(self.module, "identity_expert"):
            return y
        return y + (x * (weights * (chosen >= self.count)).sum(1, keepdim=True)).to(y.dtype)

    def replacing(self, forward: ExpertsForward) -> tuple[nn.Module, Callable[..., Any]]:
        """Return a module, and the `forward` for it that makes the layer call `forward`."""
        if self.scales_inputs:
            return self.block, partial(_llama4_block, self.block, forward)
        return self.module, forward


def routed_experts(
    model: nn.Module, linears: list[Linear], views: Mapping[str, ParameterView]
) -> RoutedExperts | None:
    """Describe the experts among one layer's linear layers.

    Experts in any other form are left to their own code, where calibration doesn't see them.
    """
    placed = [(views[linear.weight], linear) for linear in linears if linear.expert is not None]
    stacks = sorted({view.parameter for view, _ in placed}, key=lambda s: (_is_second(s), s))
    if len(stacks) < 2 or not _is_second(stacks[-1]):
        return None
    name = stacks[-1].rpartition(".")[0]
    module, block = (model.get_submodule(path) for path in (name, name.rpartition(".")[0]))
    stacked = {n: p for n, p in module.named_parameters(name, recurse=False) if p.ndim == 3}
    weights = sum(linear.rows * linear.columns for _, linear in placed)
    if stacked.keys() != {*stacks} or weights < sum(p.numel() for p in stacked.values()):
        return None
    found: list[dict[int | None, FusedLinears]] = [defaultdict(tuple), defaultdict(tuple)]
    for view, linear in sorted(placed, key=lambda pair: (pair[0].parameter, pair[0].part)):
        found[_is_second(view.parameter)][view.expert] += (linear,)
    first, second = ([product[expert] for expert in range(len(product))] for product in found)
    return RoutedExperts(name, module, block, (first, second), stacks, stacked[stacks[0]].dtype)


def _is_second(parameter: str) -> bool:
    return parameter.endswith(".down_proj")


def _llama4_block(block: Any, experts: ExpertsForward, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Compute Llama 4's block without its copy of every token for every expert."""
    x = hidden.flatten(0, -2)
    scores, logits = block.router(x)
    chosen = logits.topk(block.top_k).indices
    rows = (x[:, None] * scores.gather(1, chosen)[..., None]).flatten(0, 1)
    routed = experts(rows, chosen.reshape(-1, 1), rows.new_ones(len(rows), 1))
    return block.shared_expert(x) + routed.unflatten(0, chosen.shape).sum(1), logits
