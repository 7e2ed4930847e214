"""One decoder layer with its weights, run with its matrix products in view.

The layer's modules stay as transformers built them. Products are caught as torch calls, which
reaches `nn.Linear`, routers and experts held in 3-D tensors alike, whichever way round.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from quant_pipeline.formats.rounding import round_inputs
from quant_pipeline.formats.scheme import FP8
from quant_pipeline.models.arithmetic import call_natively
from quant_pipeline.models.carried import Arguments, Convention, State, fill_in, handed_on, places
from quant_pipeline.models.inventory import Linear
from quant_pipeline.models.memory import keep
from quant_pipeline.models.parameter_views import ParameterView

# The linears that one product computes: a single one, or an expert's gate and up together.
FusedLinears = tuple[Linear, ...]
Transform = Callable[[Tensor], Tensor]


class Head(NamedTuple):
    """What stands in for the output head's weight, and what is done to its input."""

    weight: Tensor
    inputs: Transform


@dataclass(frozen=True)
class Overlay:
    """How a layer differs from the source's."""

    # By checkpoint name.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    # By linear: what is done to its input, such as rounding.
    inputs: dict[str, Transform] = field(default_factory=dict)
    # By attention module: the scales of an FP8 cache, for keys and for values.
    cache_scales: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    # Only the last layer has one. Its hidden states take it along to the logits.
    head: Head | None = None


# The overlay for each layer's index.
Overlays = Callable[[int], Overlay]


@dataclass(frozen=True)
class Batch:
    tokens: Tensor
    hidden: Tensor
    # For each layer, what the model passes it beside the hidden states: mask, positions...
    arguments: list[Arguments]
    carried: State = field(default_factory=dict)
    # By layer: what the model adds to its output, as Qwen3-VL does its tower's deeper features.
    added: dict[int, Tensor] = field(default_factory=dict)

    @property
    def carries(self) -> bool:
        return any(map(places, self.arguments))


@dataclass(frozen=True)
class HiddenStates:
    """The hidden states of some sequences, between two layers."""

    batches: list[Batch]
    head: Head | None = None

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.batches)


class LayerHook:
    """Sees each product of a layer, and decides its result. By default it changes nothing."""

    def linear(self, fused: FusedLinears, x: Tensor, multiply: Transform) -> Tensor:
        return multiply(x)

    def attention(self, keys: Tensor, values: Tensor, attend: Callable[[], Tensor]) -> Tensor:
        return attend()


@dataclass(frozen=True)
class Layer:
    index: int
    name: str
    module: nn.Module
    device: torch.device
    linears: list[Linear]
    views: dict[str, ParameterView]
    # By name in the whole model.
    parameters: dict[str, Tensor]
    overlay: Overlay = field(default_factory=Overlay)
    convention: Convention = field(default_factory=Convention)
    wide: bool = False

    def __enter__(self) -> "Layer":
        return self

    def __exit__(self, *_: object) -> None:
        self.parameters.clear()

    def tensor(self, name: str) -> Tensor:
        view = self.views[name]
        return view.view(self.parameters[view.parameter])

    def in_float32(self) -> "Layer":
        wide = {n: p.float() if p.is_floating_point() else p for n, p in self.parameters.items()}
        return replace(self, parameters=wide, wide=True)

    def with_overlay(self, overlay: Overlay) -> "Layer":
        """A second layer. It shares the parameters that the overlay leaves alone."""
        parameters = dict(self.parameters)
        for name in {self.views[tensor].parameter for tensor in overlay.tensors}:
            parameters[name] = parameters[name].clone()
        both = Overlay(
            {},
            self.overlay.inputs | overlay.inputs,
            self.overlay.cache_scales | overlay.cache_scales,
            overlay.head or self.overlay.head,
        )
        layer = replace(self, parameters=parameters, overlay=both)
        for name, tensor in overlay.tensors.items():
            layer.tensor(name).copy_(tensor)
        return layer

    def fused_by_address(self) -> dict[int, FusedLinears]:
        """The linears of each product, by the address of the matrix that it multiplies by."""
        found: dict[int, FusedLinears] = {}
        for linear in sorted(self.linears, key=lambda one: self.views[one.weight].part):
            whole = replace(self.views[linear.weight], part=0, parts=1)
            address = whole.view(self.parameters[whole.parameter]).data_ptr()
            found[address] = (*found.get(address, ()), linear)
        return found

    def call(self, batch: Batch, hook: LayerHook | None = None) -> Tensor:
        return self.outputs(batch, hook)[0]

    def outputs(self, batch: Batch, hook: LayerHook | None = None) -> tuple[Tensor, State]:
        """The hidden states, and whatever else the next layer gets of this one."""
        state = {name.removeprefix(f"{self.name}."): p for name, p in self.parameters.items()}
        hidden = self.convention.theirs(batch.hidden.to(self.device))
        args, kwargs = fill_in(batch.arguments[self.index], batch.carried, self.device, self.wide)
        with _Interception(self, hook or LayerHook()):
            output = torch.func.functional_call(self.module, state, (hidden, *args), kwargs)
        following = batch.arguments[self.index + 1 :]
        carried = handed_on(output, kwargs, following[0] if following else ((), {}))
        return self.convention.ours(output if isinstance(output, Tensor) else output[0]), carried

    def advance(self, batch: Batch, hook: LayerHook | None = None) -> Batch:
        hidden, carried = self.outputs(batch, hook)
        if self.index in batch.added:
            hidden = hidden + batch.added[self.index].to(hidden.device)
        return replace(batch, hidden=keep(hidden), carried=carried)

    def run(self, states: HiddenStates, hook: LayerHook | None = None) -> HiddenStates:
        return HiddenStates([self.advance(batch, hook) for batch in states], self.overlay.head)


class _Interception(TorchFunctionMode):
    def __init__(self, layer: Layer, hook: LayerHook) -> None:
        super().__init__()
        self.layer, self.overlay, self.hook = layer, layer.overlay, hook
        self.fused_by_address = layer.fused_by_address()
        self.last: tuple[Tensor, Transform, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_product = func in (F.linear, torch.matmul, Tensor.matmul, torch.bmm) and len(args) > 1
        if is_product and (fused := self.fused_by_address.get(args[1].data_ptr())):
            x, weight, *rest = args
            if func is F.linear:
                return self.product(fused, x, weight, *rest, **kwargs)
            if weight.ndim == 3 and fused[0].expert is not None:
                return torch.stack([*map(self.routed_product, x, weight.mT)])
            if (
                weight.ndim == 2
                and weight.T.stride() == self.layer.tensor(fused[0].weight).stride()
            ):
                return self.product(fused, x, weight.T)
        if func is F.scaled_dot_product_attention:
            query, keys, values, *rest = args

            def attend() -> Tensor:
                return call_natively(func, query, *self.cached(keys, values), *rest, **kwargs)

            return self.hook.attention(keys, values, attend)
        return call_natively(func, *args, **kwargs)

    def product(self, fused: FusedLinears, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        def multiply(x: Tensor) -> Tensor:
            return call_natively(F.linear, self.transformed(fused, x), *args, **kwargs)

        return self.hook.linear(fused, x, multiply)

    def routed_product(self, x: Tensor, weight: Tensor) -> Tensor:
        """Llama 4 gives every expert every token, with zeros for those that go elsewhere."""
        y, routed = x.new_zeros(len(x), len(weight)), x.any(-1)
        if routed.any():
            y[routed] = self.product(self.fused_by_address[weight.data_ptr()], x[routed], weight)
        return y

    def transformed(self, fused: FusedLinears, x: Tensor) -> Tensor:
        transform = self.overlay.inputs.get(fused[0].name)
        if transform is None:
            return x
        # Query, key and value round the same input in the same way: do it once.
        if self.last is None or self.last[0] is not x or self.last[1] is not transform:
            self.last = (x, transform, transform(x))
        return self.last[2]

    def cached(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        for key_scale, value_scale in self.overlay.cache_scales.values():
            keys = round_inputs(keys, FP8, key_scale.to(keys.device))
            values = round_inputs(values, FP8, value_scale.to(keys.device))
        return keys, values
