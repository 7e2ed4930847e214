"""Run one decoder layer, and intercept its matrix products.

The layer's modules stay as transformers built them. Products are intercepted as torch calls, which
covers `nn.Linear`, routers, and experts stored in 3-D tensors in either orientation.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from quant_pipeline.devices.copies import to_device
from quant_pipeline.formats.rounding import round_inputs
from quant_pipeline.formats.scheme import FP8
from quant_pipeline.models.inventory import Linear
from quant_pipeline.models.parameter_views import ParameterView
from quant_pipeline.runtime.arithmetic import call_natively
from quant_pipeline.runtime.carried import Arguments, Convention, State, fill_in, handed_on
from quant_pipeline.runtime.lazy import merged
from quant_pipeline.runtime.memory import has_room, keep

# The linear layers that one product computes: a single one, or an expert's gate and up projections.
FusedLinears = tuple[Linear, ...]
Transform = Callable[[Tensor], Tensor]
Address = tuple[int, int]


class Head(NamedTuple):
    """A replacement for the output head's weight, and a transform of its input."""

    weight: Tensor
    inputs: Transform


class Routing(NamedTuple):
    """The arguments that transformers passes to a layer's routed experts."""

    # [token, hidden]
    x: Tensor
    # [token, choice]
    experts: Tensor
    weights: Tensor

    def places(self, expert: int) -> tuple[Tensor, Tensor]:
        """Return the token index and top-k slot of each row routed to an expert, sorted by slot."""
        choices, tokens = torch.where(self.experts.T.eq(expert))
        return tokens, choices


@dataclass(frozen=True)
class Overlay:
    """The changes that turn a source layer into a quantized one."""

    # Replacement tensors, by checkpoint name.
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    # The transform of each linear layer's input, such as activation quantization.
    inputs: dict[str, Transform] = field(default_factory=dict)
    # The key and value scales of an FP8 KV cache, by attention module.
    cache_scales: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    # Only the last layer has a head. Its hidden states carry it to where logits are computed.
    head: Head | None = None


# The overlay for each layer's index.
Overlays = Callable[[int], Overlay]


@dataclass(frozen=True)
class Batch:
    tokens: Tensor
    hidden: Tensor
    # For each layer, its arguments other than the hidden states, such as the mask and positions.
    arguments: list[Arguments]
    carried: State = field(default_factory=dict)
    # What the model adds to each layer's output, such as Qwen3-VL's vision encoder features.
    added: dict[int, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class HiddenStates:
    """The hidden states of some sequences, between two layers."""

    batches: list[Batch]
    head: Head | None = None

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.batches)

    @property
    def token_count(self) -> int:
        return sum(batch.tokens.numel() for batch in self.batches)

    def map(self, change: Callable[[Batch], Batch]) -> "HiddenStates":
        batches = list(self.batches)
        for index, batch in enumerate(self):
            batches[index] = change(batch)
        return replace(self, batches=batches)

    def overwrite(self, index: int, batch: Batch) -> None:
        """Replace one batch, reusing its buffer on whichever device, to avoid a second copy."""
        self.batches[index] = replace(batch, hidden=self.batches[index].hidden.copy_(batch.hidden))


class LayerHook:
    """Intercepts each product of a layer and returns its result. The default changes nothing."""

    def linear(self, fused: FusedLinears, x: Tensor, multiply: Transform) -> Tensor:
        return multiply(x)

    def attention(self, keys: Tensor, values: Tensor, attend: Callable[[], Tensor]) -> Tensor:
        return attend()

    def route(self, routing: Routing) -> None:
        """Observe the router's choices, if the layer passes them to its experts as usual."""


@dataclass(frozen=True)
class Layer:
    index: int
    name: str
    module: nn.Module
    device: torch.device
    linears: list[Linear]
    views: dict[str, ParameterView]
    # Keyed by the parameter's name in the whole model.
    parameters: dict[str, Tensor]
    overlay: Overlay = field(default_factory=Overlay)
    convention: Convention = field(default_factory=Convention)
    wide: bool = False
    # Expert matrices that there was no memory to copy in. Each is computed when it is used.
    substitutes: Mapping[str, Tensor] = field(default_factory=dict)

    def __enter__(self) -> "Layer":
        return self

    def __exit__(self, *_: object) -> None:
        self.parameters.clear()

    @property
    def nbytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters.values())

    def tensor(self, name: str) -> Tensor:
        stored = self._place(name)
        dtype = torch.float32 if self.wide and stored.is_floating_point() else stored.dtype
        tensor = (
            to_device(self.substitutes[name], self.device) if name in self.substitutes else stored
        )
        return tensor.to(dtype)

    def in_float32(self) -> "Layer":
        """Return the layer in float32. Stacked experts are cast one at a time, on use."""
        stacked = {view.parameter for view in self.views.values() if view.expert is not None}
        parameters = {
            name: p.float() if p.is_floating_point() and name not in stacked else p
            for name, p in self.parameters.items()
        }
        return replace(self, parameters=parameters, wide=True)

    def with_overlay(self, overlay: Overlay, in_place: bool = False) -> "Layer":
        """Return a layer with the overlay applied, which shares the unchanged parameters.

        With `in_place`, this layer's parameters are overwritten instead of being copied.
        """
        parameters, names, deferred = dict(self.parameters), defaultdict(list), set()
        for name in overlay.tensors:
            names[self.views[name].parameter].append(name)
        for parameter, tensor_names in () if in_place else names.items():
            old = parameters[parameter]
            is_narrow = self.wide and old.dtype != torch.float32
            are_experts = all(self.views[name].expert is not None for name in tensor_names)
            if are_experts and (is_narrow or not has_room(old.nbytes, self.device)):
                deferred.update(tensor_names)
            else:
                parameters[parameter] = old.clone()
        combined = Overlay(
            {},
            self.overlay.inputs | overlay.inputs,
            self.overlay.cache_scales | overlay.cache_scales,
            overlay.head or self.overlay.head,
        )
        copied = [name for name in overlay.tensors if name not in deferred]
        substitutes = merged(self.substitutes, overlay.tensors).without(copied)
        layer = replace(self, parameters=parameters, overlay=combined, substitutes=substitutes)
        for name in copied:
            layer._place(name).copy_(to_device(overlay.tensors[name], self.device))
        return layer

    @cached_property
    def fused_by_address(self) -> dict[Address, FusedLinears]:
        """Map the address of each weight matrix to the linear layers that its product computes."""
        by_address: dict[Address, FusedLinears] = {}
        for linear in sorted(self.linears, key=lambda one: self.views[one.weight].part):
            whole = replace(self.views[linear.weight], part=0, parts=1)
            place = address(whole.view(self.parameters[whole.parameter]))
            by_address[place] = (*by_address.get(place, ()), linear)
        return by_address

    def call(self, batch: Batch, hook: LayerHook | None = None) -> Tensor:
        return self.outputs(batch, hook)[0]

    def outputs(self, batch: Batch, hook: LayerHook | None = None) -> tuple[Tensor, State]:
        """Return the output hidden states, and any other state that the next layer needs."""
        hook, state = hook or LayerHook(), self._state(self.name)
        hidden = self.convention.theirs(to_device(batch.hidden, self.device))
        args, kwargs = fill_in(batch.arguments[self.index], batch.carried, self.device, self.wide)
        with self._showing_routing(hook), _Interception(self, hook):
            output = torch.func.functional_call(self.module, state, (hidden, *args), kwargs)
        following = batch.arguments[self.index + 1 :]
        carried = handed_on(output, kwargs, following[0] if following else ((), {}))
        return self.convention.ours(output if isinstance(output, Tensor) else output[0]), carried

    def advance(self, batch: Batch, hook: LayerHook | None = None) -> Batch:
        hidden, carried = self.outputs(batch, hook)
        if self.index in batch.added:
            hidden = hidden + batch.added[self.index].to(hidden.device)
        return replace(batch, hidden=hidden, carried=carried)

    def run(self, states: HiddenStates, hook: LayerHook | None = None) -> HiddenStates:
        def advance(batch: Batch) -> Batch:
            following = self.advance(batch, hook)
            return replace(following, hidden=keep(following.hidden))

        return replace(states.map(advance), head=self.overlay.head)

    def run_experts(self, routing: Routing, hook: LayerHook) -> Tensor:
        """Run only the routed experts, with the given routing."""
        assert self._experts
        name, module = self._experts
        with _Interception(self, hook):
            return torch.func.functional_call(module, self._state(name), tuple(routing))

    @cached_property
    def _experts(self) -> tuple[str, nn.Module] | None:
        first = next((linear for linear in self.linears if linear.expert is not None), None)
        if first is None:
            return None
        name = self.views[first.weight].parameter.rpartition(".")[0]
        return name, self.module.get_submodule(name.removeprefix(f"{self.name}."))

    def _showing_routing(self, hook: LayerHook) -> AbstractContextManager[Any]:
        def show(_: nn.Module, args: tuple[Any, ...]) -> None:
            if [getattr(arg, "ndim", 0) for arg in args] == [2] * 3:
                routing = Routing(*args)
                if routing.experts.shape == routing.weights.shape:
                    hook.route(routing)

        return self._experts[1].register_forward_pre_hook(show) if self._experts else nullcontext()

    def _state(self, module: str) -> dict[str, Tensor]:
        names = (name for name in self.parameters if name.startswith(f"{module}."))
        return {name.removeprefix(f"{module}."): self.parameters[name] for name in names}

    def _place(self, name: str) -> Tensor:
        view = self.views[name]
        return view.view(self.parameters[view.parameter])


def address(tensor: Tensor) -> Address:
    """Identify where a tensor's data starts. Unlike `data_ptr`, this works for meta tensors."""
    return tensor.untyped_storage()._cdata, int(tensor.storage_offset())


class _Interception(TorchFunctionMode):
    def __init__(self, layer: Layer, hook: LayerHook) -> None:
        super().__init__()
        self.layer, self.overlay, self.hook = layer, layer.overlay, hook
        self.fused_by_address = layer.fused_by_address
        self.last: tuple[Tensor, Transform, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_product = func in (F.linear, torch.matmul, Tensor.matmul, torch.bmm) and len(args) > 1
        if is_product and (fused := self.fused_by_address.get(address(args[1]))):
            x, weight, *rest = args
            if func is F.linear:
                return self.product(fused, x, weight, *rest, **kwargs)
            if weight.ndim == 3 and fused[0].expert is not None:
                return torch.stack([*map(self.routed_product, x, weight.mT)])
            if (
                weight.ndim == 2
                and weight.T.stride() == self.layer._place(fused[0].weight).stride()
            ):
                return self.product(fused, x, weight.T)
        if func is F.scaled_dot_product_attention:
            query, keys, values, *rest = args

            def attend() -> Tensor:
                return call_natively(func, query, *self.cached(keys, values), *rest, **kwargs)

            return self.hook.attention(keys, values, attend)
        return call_natively(func, *args, **kwargs)

    def product(
        self, fused: FusedLinears, x: Tensor, weight: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        def multiply(x: Tensor) -> Tensor:
            matrix = self.matrix(fused, weight)
            return call_natively(F.linear, self.transformed(fused, x), matrix, *args, **kwargs)

        return self.hook.linear(fused, x, multiply)

    def matrix(self, fused: FusedLinears, stored: Tensor) -> Tensor:
        layer = self.layer
        is_narrow = layer.wide and stored.dtype != torch.float32
        if is_narrow or any(linear.weight in layer.substitutes for linear in fused):
            joined = torch.cat([layer.tensor(linear.weight) for linear in fused])
            # Keep the same memory layout, so that the product sums in the same order.
            return joined if stored.is_contiguous() else joined.T.contiguous().T
        return stored

    def routed_product(self, x: Tensor, weight: Tensor) -> Tensor:
        """Multiply only an expert's routed rows. Llama 4 passes zeros for the other tokens."""
        y, (routed,) = x.new_zeros(len(x), len(weight)), x.any(-1).nonzero(as_tuple=True)
        if len(routed):
            y[routed] = self.product(self.fused_by_address[address(weight)], x[routed], weight)
        return y

    def transformed(self, fused: FusedLinears, x: Tensor) -> Tensor:
        transform = self.overlay.inputs.get(fused[0].name)
        if transform is None:
            return x
        # The query, key and value projections share an input, so quantize it only once.
        if self.last is None or self.last[0] is not x or self.last[1] is not transform:
            self.last = (x, transform, transform(x))
        return self.last[2]

    def cached(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Fake-quantize keys and values as an FP8 KV cache would, if the overlay has one."""
        for key_scale, value_scale in self.overlay.cache_scales.values():
            keys = round_inputs(keys, FP8, key_scale.to(keys.device))
            values = round_inputs(values, FP8, value_scale.to(keys.device))
        return keys, values
