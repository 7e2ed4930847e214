"""Run one decoder layer, and intercept its matrix products.

The layer's modules stay as transformers built them. Products are intercepted as torch calls, which
covers `nn.Linear` and routers. Routed experts are run in groups, by `runtime/experts.py`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from quant_pipeline.devices.copies import to_device
from quant_pipeline.formats.rounding import round_inputs
from quant_pipeline.formats.scheme import FP8
from quant_pipeline.models.experts import FIRST, FusedLinears, RoutedExperts
from quant_pipeline.models.inventory import Linear
from quant_pipeline.models.parameter_views import ParameterView
from quant_pipeline.runtime.arithmetic import call_natively
from quant_pipeline.runtime.carried import Arguments, Convention, State, fill_in, handed_on
from quant_pipeline.runtime.dispatch import Rows
from quant_pipeline.runtime.experts import (
    Product,
    Routed,
    Routing,
    Supplied,
    Transform,
    collect_routing,
    routed_alone,
    run_experts,
    token_spans,
)
from quant_pipeline.runtime.lazy import LazyTensors, merged
from quant_pipeline.runtime.memory import keep
from quant_pipeline.runtime.ranks import Ranks, acting_as, ranks
from quant_pipeline.runtime.stacks import stack_slices

T = TypeVar("T")
Address = tuple[int, int]


# Two experts show everything that tracing needs to know about all of them.
FEW_EXPERTS = 2


class Stop(Exception):
    """Raised to end a forward pass early, once the needed values have been captured."""


class Head(NamedTuple):
    """A replacement for the output head's weight, and a transform of its input."""

    weight: Tensor
    inputs: Transform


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
    # What an adapter adds to a linear layer's output, given its input before any transform.
    added: dict[str, Transform] = field(default_factory=dict)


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
    # The output of the next layer's routed experts, if they have already been run.
    supplied: Supplied | None = None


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

    def collect(self, of_batch: Callable[[int], T]) -> list[T]:
        """Call a function with the index of each batch."""
        return [of_batch(index) for index, _ in enumerate(self)]

    def overwrite(self, index: int, batch: Batch) -> None:
        """Replace one batch, reusing its buffer on whichever device, to avoid a second copy."""
        self.batches[index] = replace(batch, hidden=self.batches[index].hidden.copy_(batch.hidden))


class LayerHook:
    """Intercepts each product of a layer and returns its result. The default changes nothing."""

    # Whether the hook affects what it is given later, so that a batch can't be run twice.
    runs_batches_whole = False
    # Whether each routed expert's products go through `linear`, and not through `group`.
    takes_experts_singly = False
    # What `group` records by the names of the experts' linear layers. See `Dispatch.groups`.
    tables: tuple[dict[str, Any], ...] = ()

    def linear(self, fused: FusedLinears, x: Tensor, multiply: Transform) -> Tensor:
        return multiply(x)

    def group(self, product: Product, rows: Rows, x: Tensor) -> Tensor:
        """Intercept the product of a group of routed experts, on padded [expert, row, channel]."""
        return product(x)

    def attention(self, keys: Tensor, values: Tensor, attend: Callable[[], Tensor]) -> Tensor:
        return attend()

    def experts(self, routing: Routing, run: Callable[[Routing], Tensor]) -> Tensor:
        return run(routing)

    def route(self, routing: Routing) -> None:
        """Observe the router's choices, if they are given with the tokens as they are."""


class ProbeHook(LayerHook):
    """A hook for a few tokens, which sees every routed expert as ordinary linear layers."""

    runs_batches_whole = takes_experts_singly = True


class _UntilExperts(LayerHook):
    routing: Routing

    def experts(self, routing: Routing, run: Callable[[Routing], Tensor]) -> Tensor:
        self.routing = routing
        raise Stop


@dataclass(frozen=True)
class Layer:
    index: int
    name: str
    module: nn.Module
    device: torch.device
    linears: list[Linear]
    views: dict[str, ParameterView]
    # Keyed by the parameter's name in the whole model. The routed experts' weights are not here.
    parameters: dict[str, Tensor]
    overlay: Overlay = field(default_factory=Overlay)
    convention: Convention = field(default_factory=Convention)
    wide: bool = False
    experts: RoutedExperts | None = None
    # The weights of this rank's experts, by checkpoint name. Those that the device has no room for
    # are on the host.
    matrices: dict[str, Tensor] = field(default_factory=dict)
    # The [matrix, output, input] tensors that `matrices` are views of, each with its names.
    buffers: list[tuple[list[str], Tensor]] = field(default_factory=list)
    # The experts' weights that are computed on use: an overlay's, and those of other ranks.
    substitutes: LazyTensors = field(default_factory=merged)
    # If it is set, every token goes to one of this many experts.
    few_experts: int | None = None

    def __enter__(self) -> "Layer":
        return self

    def __exit__(self, *_: object) -> None:
        self.parameters.clear()
        self.matrices.clear()
        self.buffers.clear()

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.parameters | self.matrices).values())

    @property
    def routed(self) -> RoutedExperts:
        assert self.experts
        return self.experts

    @property
    def experts_dtype(self) -> torch.dtype:
        return torch.float32 if self.wide else self.routed.dtype

    def is_routed(self, linear: str) -> bool:
        return self.experts is not None and linear in self.experts.names

    def owns(self, name: str) -> bool:
        """Whether this rank holds a tensor. Only the routed experts' weights are divided."""
        is_shared = not self.is_routed(name.removesuffix(".weight"))
        return name in self.matrices or (is_shared and not self._is_stack(name))

    def shape(self, name: str) -> torch.Size:
        view = self.views[name]
        if view.parameter in self.parameters:
            return self._place(name).shape
        return view.view(self.module.get_parameter(self._inside(view.parameter))).shape

    def tensor(self, name: str) -> Tensor:
        if self.views[name].parameter in self.parameters:
            return self._place(name)
        if self._is_stack(name):
            whole = torch.empty(self.shape(name), dtype=self.experts_dtype, device=self.device)
            for part in self._parts(name):
                self.views[part].inside(self.views[name]).view(whole).copy_(self.tensor(part))
            return whole
        source = self.substitutes if name in self.substitutes else self.matrices
        return to_device(source[name], self.device).to(self.experts_dtype)

    def own_tensors(self) -> LazyTensors:
        return LazyTensors({n: partial(self.tensor, n) for n in self.views if self.owns(n)})

    def stacked(self, fused: list[FusedLinears]) -> Tensor:
        """Return one product's weights for some experts, as [expert, output, input]."""
        names = [linear.weight for linears in fused for linear in linears]
        if (stack := self.substitutes.stack(names)) is not None:
            return stack.to(self.experts_dtype).view(len(fused), -1, stack.shape[2])
        parts = [*map(self.tensor, names)]
        joined = torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()
        return joined.view(len(fused), -1, joined.shape[1])

    def in_float32(self) -> "Layer":
        """Return the layer in float32. Routed experts are cast when they are used."""
        parameters = {
            name: p.float() if p.is_floating_point() else p for name, p in self.parameters.items()
        }
        return self._with_own_references(parameters=parameters, wide=True)

    def with_few_experts(self) -> "Layer":
        """Return the layer with its tokens sent to its first experts, which is enough to trace."""
        few = min(FEW_EXPERTS, self.experts.count) if self.experts else None
        return replace(self, few_experts=few)

    def with_overlay(self, overlay: Overlay, in_place: bool = False) -> "Layer":
        """Return a layer with the overlay applied, which shares the unchanged parameters.

        The weights of routed experts are computed when they are used. With `in_place`, this layer's
        tensors are overwritten instead, and so each that the rank holds is computed exactly once.
        """
        tensors, parameters = self._by_matrix(overlay.tensors), dict(self.parameters)
        changed = {self.views[name].parameter for name in tensors} & parameters.keys()
        parameters |= {} if in_place else {name: parameters[name].clone() for name in changed}
        copied = [
            name
            for name in tensors
            if self.views[name].parameter in changed or (in_place and name in self.matrices)
        ]
        combined = Overlay(
            {},
            self.overlay.inputs | overlay.inputs,
            self.overlay.cache_scales | overlay.cache_scales,
            overlay.head or self.overlay.head,
            self.overlay.added | overlay.added,
        )
        layer = self._with_own_references(
            parameters=parameters,
            overlay=combined,
            substitutes=merged(self.substitutes, tensors).without(copied),
        )
        filled = self._fill_buffers(tensors) if in_place else set()
        for name in (name for name in copied if name not in filled):
            place = layer.matrices[name] if name in layer.matrices else layer._place(name)
            place.copy_(to_device(tensors[name], self.device).to(place.dtype))
        return layer

    @cached_property
    def fused_by_address(self) -> dict[Address, FusedLinears]:
        """Map the address of each weight matrix to the linear layers that its product computes."""
        by_address: dict[Address, FusedLinears] = {}
        dense = (linear for linear in self.linears if linear.expert is None)
        for linear in sorted(dense, key=lambda one: self.views[one.weight].part):
            place = address(self.parameters[self.views[linear.weight].parameter])
            by_address[place] = (*by_address.get(place, ()), linear)
        return by_address

    def call(self, batch: Batch, hook: LayerHook | None = None) -> Tensor:
        return self.outputs(batch, hook)[0]

    def outputs(self, batch: Batch, hook: LayerHook | None = None) -> tuple[Tensor, State]:
        """Return the output hidden states, and any other state that the next layer needs."""
        hook, state = hook or LayerHook(), self.state(self.name)
        hidden = self.convention.theirs(to_device(batch.hidden, self.device))
        args, kwargs = fill_in(batch.arguments[self.index], batch.carried, self.device, self.wide)
        with self._replacing_experts(batch, hook), _Interception(self, hook):
            output = torch.func.functional_call(self.module, state, (hidden, *args), kwargs)
        following = batch.arguments[self.index + 1 :]
        carried = handed_on(output, kwargs, following[0] if following else ((), {}))
        return self.convention.ours(output if isinstance(output, Tensor) else output[0]), carried

    def advance(self, batch: Batch, hook: LayerHook | None = None) -> Batch:
        hidden, carried = self.outputs(batch, hook)
        if self.index in batch.added:
            hidden = hidden + batch.added[self.index].to(hidden.device)
        return replace(batch, hidden=hidden, carried=carried, supplied=None)

    def run(self, states: HiddenStates, hook: LayerHook | None = None) -> HiddenStates:
        """Advance every batch. All ranks must call this together, as they share the experts."""

        def advance(batch: Batch) -> Batch:
            following = self.advance(batch, hook)
            return replace(following, hidden=keep(following.hidden))

        is_alone = len(states.batches) == ranks().count == 1
        if not (is_alone or (hook and hook.runs_batches_whole)):
            states = self.with_experts_run(states, hook)
        return replace(states.map(advance), head=self.overlay.head)

    def with_experts_run(self, states: HiddenStates, hook: LayerHook | None = None) -> HiddenStates:
        """Return the same hidden states, with the output of the layer's routed experts supplied."""
        if not self.experts:
            return states
        return self.supply(states, run_experts(self, self.route(states), hook or LayerHook()))

    @torch.no_grad()
    def route(self, states: HiddenStates) -> Routed:
        """Run each batch as far as the routed experts, and collect what they are given."""
        first = (linears[0].name for linears in self.routed.products[FIRST][: self.routed.count])
        transform, *others = {self.overlay.inputs.get(name) for name in first}
        # A rank may know only the transforms of its own experts.
        is_shared = {*ranks().gather(bool(transform and not others))} == {True}

        def routing_of(index: int) -> Routing:
            hook = _UntilExperts()
            with suppress(Stop):
                self.call(states.batches[index], hook)
            routing = hook.routing
            return routing._replace(x=transform(routing.x)) if transform and is_shared else routing

        return collect_routing(self, states, routing_of)._replace(is_transformed=is_shared)

    def supply(
        self, states: HiddenStates, output: Tensor, gradients: tuple[Tensor, Tensor] | None = None
    ) -> HiddenStates:
        """Give each batch its rows of the experts' output, and of any gradients at their inputs."""
        batches = [
            replace(
                batch,
                supplied=Supplied(
                    output[span], gradients and (gradients[0][span], gradients[1][span])
                ),
            )
            for batch, span in zip(states.batches, token_spans(self, states), strict=True)
        ]
        return replace(states, batches=batches)

    def skipping_experts(self, batch: Batch) -> Batch:
        """Return a batch for which the routed experts give zeros, to measure the other tensors."""
        if not self.experts:
            return batch
        shape = self.experts.rows_per_token * batch.tokens.numel(), self.experts.width
        zeros = torch.zeros(shape, dtype=self.experts_dtype, device=self.device)
        return replace(batch, supplied=Supplied(zeros))

    def run_experts(self, routing: Routing, hook: LayerHook) -> Tensor:
        """Run only the routed experts, without other ranks. Their experts are read if needed."""
        with acting_as(Ranks()):
            return to_device(run_experts(self, routed_alone(self, routing), hook), self.device)

    def state(self, module: str) -> dict[str, Tensor]:
        names = (name for name in self.parameters if name.startswith(f"{module}."))
        return {name.removeprefix(f"{module}."): self.parameters[name] for name in names}

    @contextmanager
    def _replacing_experts(self, batch: Batch, hook: LayerHook) -> Iterator[None]:
        def run(routing: Routing) -> Tensor:
            supplied = batch.supplied
            output = supplied.given(routing) if supplied else self.run_experts(routing, hook)
            return self.routed.with_identity(output, *routing)

        def forward(*args: Tensor) -> Tensor:
            if not self.routed.scales_inputs:
                hook.route(Routing(*args))
            return hook.experts(Routing(*args), run)

        if not self.experts:
            yield
            return
        module, replacement = self.experts.replacing(forward)
        module.forward = replacement
        try:
            yield
        finally:
            del module.forward

    def _inside(self, name: str) -> str:
        return name.removeprefix(f"{self.name}.")

    def _is_stack(self, name: str) -> bool:
        """Whether this is a 3-D tensor of the files, which holds a matrix for each expert."""
        view = self.views[name]
        return view.expert is None and view.parameter not in self.parameters

    def _parts(self, stack: str) -> list[str]:
        return [linear.weight for linear in self.linears if linear.source == stack]

    def _with_own_references(self, **changes: Any) -> "Layer":
        """Return a changed layer that can be closed without closing this one."""
        return replace(self, matrices=dict(self.matrices), buffers=list(self.buffers), **changes)

    def _fill_buffers(self, tensors: LazyTensors) -> set[str]:
        """Overwrite the experts' weights that can be made in stacks, and return their names."""
        filled: set[str] = set()
        for names, buffer in self.buffers if tensors else ():
            for part in stack_slices(len(names), buffer.shape[1:].numel(), self.device):
                if (stack := tensors.stack(names[part])) is not None:
                    buffer[part].copy_(stack.to(buffer.dtype))
                    filled.update(names[part])
                del stack
        return filled

    def _by_matrix(self, tensors: Mapping[str, Tensor]) -> LazyTensors:
        """Replace any 3-D tensors of experts with their matrices."""

        def matrix(stack: str, part: str) -> Tensor:
            return self.views[part].inside(self.views[stack]).view(tensors[stack])

        stacks = [name for name in tensors if self._is_stack(name)]
        parts = {p: partial(matrix, stack, p) for stack in stacks for p in self._parts(stack)}
        return merged(LazyTensors(parts), tensors).without(stacks)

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
        is_product = func in (F.linear, torch.matmul, Tensor.matmul) and len(args) > 1
        if is_product and (fused := self.fused_by_address.get(address(args[1]))):
            x, weight, *rest = args
            if func is F.linear:
                return self.product(fused, x, weight, *rest, **kwargs)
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
            y = call_natively(F.linear, self.transformed(fused, x), weight, *args, **kwargs)
            if self.overlay.added:
                for linear, part in zip(
                    fused, y.split([one.rows for one in fused], -1), strict=True
                ):
                    if add := self.overlay.added.get(linear.name):
                        part += add(x)
            return y

        return self.hook.linear(fused, x, multiply)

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
