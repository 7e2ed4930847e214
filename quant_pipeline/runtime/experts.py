"""Run a layer's routed experts on the tokens of all batches, one group of experts at a time.

A pass first runs each batch as far as the experts, then runs the experts, and then runs each batch
again with their output supplied. That computes attention twice, but an expert's weights come to the
GPU only once, and the ranks communicate only between the two runs.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quant_pipeline.devices.copies import to_device
from quant_pipeline.models.experts import FIRST, SECOND, FusedLinears
from quant_pipeline.runtime.arithmetic import call_natively
from quant_pipeline.runtime.dispatch import Dispatch, Group, Rows
from quant_pipeline.runtime.memory import allocate

if TYPE_CHECKING:
    from quant_pipeline.runtime.layer import HiddenStates, Layer, LayerHook

Transform = Callable[[Tensor], Tensor]
# A forward pass has in hand this many weights for each activation of a step.
WEIGHTS_IN_HAND = 2


class Routing(NamedTuple):
    """The arguments that transformers passes to a layer's routed experts."""

    # [token, hidden]
    x: Tensor
    # [token, slot]
    experts: Tensor
    weights: Tensor


class Routed(NamedTuple):
    """The routing of all of this rank's tokens. `x` is on the host if the device has no room."""

    x: Tensor
    weights: Tensor
    dispatch: Dispatch
    # Whether `x` has been through the first product's transform, which is cheaper to apply to each
    # token than to each of its rows.
    is_transformed: bool = False


class Supplied(NamedTuple):
    """The experts' output for one batch, which a layer then uses instead of running them."""

    output: Tensor
    # For a backward pass: the gradients at the experts' input and at the router's weights.
    gradients: tuple[Tensor, Tensor] | None = None

    def given(self, routing: Routing) -> Tensor:
        # The layer may modify the output in place.
        output = to_device(self.output, routing.x.device).clone()
        if self.gradients is None:
            return output
        return _KnownGradients.apply(output, routing.x, routing.weights, self.gradients)


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: Tensor, x: Tensor, _: Tensor, gradients: Any) -> Tensor:
        context.gradients = [to_device(gradient, x.device) for gradient in gradients]
        return output.clone()

    @staticmethod
    def backward(context: Any, *_: Tensor) -> Any:
        return None, *context.gradients, None


@dataclass(frozen=True)
class Product:
    """The first or the second matrix product of a group of experts."""

    fused: list[FusedLinears]
    # [expert, output, input]
    weight: Tensor
    bias: Tensor | None
    # Each expert's transform of its input, such as activation quantization.
    transforms: list[Transform | None]

    def __call__(self, x: Tensor) -> Tensor:
        x, bias = self.transformed(x), self.bias
        if len(x) == 1:  # A CPU's kernels for a single matrix are faster.
            y = call_natively(F.linear, x[0], self.weight[0])[None]
        else:
            y = call_natively(torch.bmm, x, self.weight.mT)
        return y if bias is None else y + bias[:, None]

    def transformed(self, x: Tensor) -> Tensor:
        if len(distinct := {*self.transforms}) == 1:
            transform = distinct.pop()
            return transform(x.flatten(0, 1)).view(x.shape) if transform else x
        pairs = zip(self.transforms, x, strict=True)
        return torch.stack([transform(rows) if transform else rows for transform, rows in pairs])

    def through(self, hook: "LayerHook", rows: Rows, x: Tensor) -> Tensor:
        if hook.takes_experts_singly:
            return hook.linear(self.fused[0], x[0], lambda x: self(x[None])[0])[None]
        return hook.group(self, rows, x)


def product(layer: "Layer", group: Group, which: int, transforms: bool = True) -> Product:
    """Bring the weights of a group's FIRST or SECOND product to the device."""
    fused = [layer.routed.products[which][expert] for expert in group.experts]
    bias = layer.parameters.get(layer.routed.bias_name(which))
    return Product(
        fused,
        layer.stacked(fused),
        None if bias is None else bias.index_select(0, group.indices),
        [layer.overlay.inputs.get(linears[0].name) if transforms else None for linears in fused],
    )


def second_inputs(layer: "Layer", rows: Rows, first_outputs: Tensor) -> Tensor:
    return rows.without_padding(layer.routed.activate(first_outputs))


def token_spans(layer: "Layer", states: "HiddenStates") -> list[slice]:
    """Return where each batch lies in a tensor that has a row for each token of all batches."""
    sizes = [layer.routed.rows_per_token * batch.tokens.numel() for batch in states.batches]
    ends = np.cumsum(sizes).tolist()
    return [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]


def for_each_token(layer: "Layer", states: "HiddenStates") -> Tensor:
    """Allocate a [token, hidden] tensor for all batches, on the device if memory allows."""
    shape = layer.routed.rows_per_token * states.token_count, layer.routed.width
    return allocate(shape, layer.experts_dtype, layer.device)


def collect_routing(
    layer: "Layer", states: "HiddenStates", routing_of: Callable[[int], Routing]
) -> Routed:
    """Join the routing of every batch, which `routing_of` gives for the batch's index."""
    x, spans = for_each_token(layer, states), token_spans(layer, states)

    def store(index: int) -> _Choices:
        routing = routing_of(index)
        x[spans[index]] = routing.x
        return _choices(layer, routing)

    return _sorted(layer, x, states.collect(store))


def routed_alone(layer: "Layer", routing: Routing) -> Routed:
    return _sorted(layer, routing.x, [_choices(layer, routing)])


class _Choices(NamedTuple):
    experts: Tensor
    weights: Tensor
    counts: list[int]


def _choices(layer: "Layer", routing: Routing) -> _Choices:
    count = layer.few_experts or layer.routed.count
    experts = routing.experts % count if layer.few_experts else routing.experts
    counts = torch.bincount(experts.flatten(), minlength=count)[:count].tolist()
    return _Choices(experts, routing.weights.float(), counts)


def _sorted(layer: "Layer", x: Tensor, parts: list[_Choices]) -> Routed:
    if not parts:  # This rank has no sequences, but it still owns experts.
        nothing = torch.empty(0, 1, device=layer.device)
        parts = [_Choices(nothing.long(), nothing, [0] * layer.routed.count)]
    experts, weights, counts = zip(*parts, strict=True)
    return Routed(
        x, torch.cat(weights), Dispatch(torch.cat(experts), np.sum(counts, 0), x.shape[1])
    )


@torch.no_grad()
def run_experts(layer: "Layer", routed: Routed, hook: "LayerHook") -> Tensor:
    """Return the weighted sum of each token's experts, as [token, hidden]."""
    total = allocate(routed.x.shape, routed.x.dtype, layer.device).zero_()
    for group in _groups(layer, routed, hook):
        experts = _in_hand(layer, routed, group, hook)
        for rows in group.steps(at_once=hook.takes_experts_singly):
            x, weights = rows.of_tokens(routed.x), rows.of_choices(routed.weights)
            rows.add_to_tokens(total, experts(rows, x).mul_(weights) if rows.length else x)
        del experts  # Free these weights before the next are loaded.
    return total


def backpropagate_experts(
    layer: "Layer", routed: Routed, gradient: Tensor, hook: "LayerHook"
) -> tuple[Tensor, Tensor]:
    """Turn the gradient at the experts' output into those at their input and at the weights."""
    at_x = allocate(routed.x.shape, routed.x.dtype, layer.device).zero_()
    at_weights = torch.zeros_like(routed.weights)
    for group in _groups(layer, routed, hook):
        experts = _in_hand(layer, routed, group, hook)
        for rows in group.steps():
            x, weights = rows.of_tokens(routed.x), rows.of_choices(routed.weights)
            at_output = rows.of_tokens(gradient)
            if rows.length:
                with torch.enable_grad():
                    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
                    output = (experts(rows, x) * weights).to(x.dtype)
                    x, weights = torch.autograd.grad(output, (x, weights), at_output)
            rows.add_to_tokens(at_x, x)
            rows.put_in_choices(at_weights, weights)
        del experts
    return at_x, at_weights


def _groups(layer: "Layer", routed: Routed, hook: "LayerHook") -> Iterable[Group]:
    fitting = WEIGHTS_IN_HAND * routed.dispatch.step // layer.routed.size
    size = 1 if hook.takes_experts_singly else max(1, fitting)
    return routed.dispatch.groups(size, *hook.tables)


def _in_hand(
    layer: "Layer", routed: Routed, group: Group, hook: "LayerHook"
) -> Callable[[Rows, Tensor], Tensor]:
    """Return the function that a group computes. Experts without tokens are never loaded."""
    if not any(group.tokens):
        return lambda _, x: x
    first = product(layer, group, FIRST, not routed.is_transformed)
    second, norm = product(layer, group, SECOND), f"{layer.routed.name}.post_expert_norm"

    def experts(rows: Rows, x: Tensor) -> Tensor:
        y = second.through(hook, rows, second_inputs(layer, rows, first.through(hook, rows, x)))
        if not getattr(layer.routed.module, "has_post_expert_norm", False):
            return y
        return torch.func.functional_call(
            layer.routed.module.post_expert_norm, layer.state(norm), y
        )

    return experts
