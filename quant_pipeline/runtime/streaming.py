"""A model that is read from its files one decoder layer at a time."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from quant_pipeline.devices.copies import to_device
from quant_pipeline.errors import Refusal
from quant_pipeline.models.experts import RoutedExperts, routed_experts
from quant_pipeline.models.inventory import Linear
from quant_pipeline.models.skeleton import decoder_layers, output_head, text_model
from quant_pipeline.models.source import Source
from quant_pipeline.runtime.arithmetic import NativeArithmetic
from quant_pipeline.runtime.carried import CONVENTIONS, Carried, Convention, mark_shared
from quant_pipeline.runtime.images import Images
from quant_pipeline.runtime.layer import Batch, Head, HiddenStates, Layer, Overlay, Stop
from quant_pipeline.runtime.lazy import LazyTensors
from quant_pipeline.runtime.memory import HOST, allocate, keep, room, sequences_in_a_batch
from quant_pipeline.runtime.ranks import ranks
from quant_pipeline.runtime.stacks import stack_slices
from quant_pipeline.runtime.unscored import Unscored, mask_unscored

# Experts are held in buffers of at most this many bytes, as torch rounds pinned ones up to a power
# of two. At least this share of the device's room is kept from them.
EXPERT_BUFFER, KEPT_FROM_EXPERTS = 1 << 30, 0.25


class StreamedModel(Source):
    def __init__(
        self,
        folder: Path,
        device: str,
        tensors: Mapping[str, Tensor] | None = None,
        images: Images | None = None,
        unscored: Unscored | None = None,
    ) -> None:
        super().__init__(folder, tensors, device)
        self.images, self.unscored = images, unscored
        self._stack, self.layers = decoder_layers(self.skeleton)
        # The bytes of device memory that a pass needs more than the experts' weights do.
        self.reserve = 0
        self._seen: dict[bytes, Batch] = {}
        self._batch_sizes: dict[int, int] = {}
        for module in self.skeleton.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if not buffer.is_meta:
                    setattr(module, name, buffer.to(self.device))

    def layer_name(self, index: int) -> str:
        return f"{self._stack}.{index}"

    def layer(self, index: int, overlay: Overlay | None = None) -> Layer:
        """Load one layer, with this rank's share of its experts.

        Tensors that the overlay replaces are never read.
        """
        name, replaced = self.layer_name(index), overlay.tensors if overlay else ()
        linears = [linear for linear in self.inventory.linears.values() if linear.layer == index]
        experts = routed_experts(self.skeleton, linears, self.inventory.views)
        stacks = experts.stacks if experts else []
        parameters = self.read(f"{name}.", replaced, without=stacks)
        buffers = self._own_experts(experts, replaced) if experts else []
        matrices = {n: m for held, buffer in buffers for n, m in zip(held, buffer, strict=True)}
        names = {*parameters, *stacks}
        others = {
            linear.weight: partial(self.matrix, linear)
            for linear in linears
            if experts and linear.expert is not None and linear.weight not in matrices
        }
        layer = Layer(
            index,
            name,
            self.layers[index],
            self.device,
            linears,
            {n: view for n, view in self.inventory.views.items() if view.parameter in names},
            parameters,
            convention=self._convention,
            experts=experts,
            matrices=matrices,
            buffers=buffers,
            substitutes=LazyTensors(others),
        )
        return layer if overlay is None else layer.with_overlay(overlay, in_place=True)

    def _own_experts(
        self, experts: RoutedExperts, skip: Container[str]
    ) -> list[tuple[list[str], Tensor]]:
        """Read this rank's experts. They fill the device's room, then the host's, then the disk."""
        own, buffers, singles = ranks().share(experts.count), [], dict[Linear, Tensor]()
        reserve = max(self.reserve, int(KEPT_FROM_EXPERTS * room(self.device)))
        reserve *= self.device.type != "cpu"
        max_pinned = self._host_room
        for product in experts.products:
            unit, shape = len(product[0]), (product[0][0].rows, product[0][0].columns)
            size, held = math.prod(shape), [linear for fused in product[own] for linear in fused]
            at_once = unit * max(1, EXPERT_BUFFER // (unit * size * experts.dtype.itemsize))
            for linears in (
                held[first : first + at_once] for first in range(0, len(held), at_once)
            ):
                buffer = allocate(
                    (len(linears), *shape), experts.dtype, self.device, reserve, max_pinned
                )
                max_pinned -= buffer.nbytes * buffer.is_cpu
                buffers.append(([linear.weight for linear in linears], buffer))
                for part in stack_slices(len(linears), size, self.device, unit):
                    wanted = [linear for linear in linears[part] if linear.weight not in skip]
                    if wanted == linears[part] and self._tensors is None:
                        buffer[part].copy_(self.stack(wanted))
                    elif wanted:
                        singles |= dict(zip(linears[part], buffer[part], strict=True))
        for linear, matrix in self.matrices(one for one in singles if one.weight not in skip):
            singles[linear].copy_(matrix)
        self.refuse_if_changed()
        return buffers

    @cached_property
    def _host_room(self) -> int:
        """The bytes that a layer's experts may pin, which leaves the rest of the host to the codes.

        It is measured once, because torch keeps an earlier layer's pinned buffers for the next.
        """
        return room(HOST)

    def unload(self) -> None:
        """Free the device's copies of the embeddings, the head and the vision encoder."""
        vars(self).pop("outer_parameters", None)
        vars(self).pop("_vision_parameters", None)
        self._seen.clear()

    def batch_size(self, length: int) -> int:
        """Return the batch size, cached so that every pass over the same tokens batches alike."""
        if length not in self._batch_sizes:
            width = max(
                max(linear.rows, linear.columns) for linear in self.inventory.linears.values()
            )
            self._batch_sizes[length] = sequences_in_a_batch(length, width, self.device)
        # Each sequence's images give it masks and positions of its own.
        return 1 if self.images else self._batch_sizes[length]

    def embed(self, tokens: Tensor) -> HiddenStates:
        """Compute the first layer's input, and record each layer's mask and positions."""
        batches: list[Batch] = []
        for chunk in tokens.split(self.batch_size(tokens.shape[1])) if len(tokens) else ():
            if self.images and chunk[0] in self.images:
                batches.append(self._with_images(self.images, chunk))
                continue
            batch = self._record_calls(chunk, {})
            # Masks and positions rarely depend on the tokens, and then one copy serves all.
            if batches and _equal(batch.arguments, batches[-1].arguments):
                batch = replace(batch, arguments=batches[-1].arguments)
            batches.append(batch)
        return HiddenStates(batches)

    def labels(self, tokens: Tensor) -> Tensor:
        """Return a sequence's labels, with -1 for unscored tokens: images and shared prefixes."""
        labels = self.images.masked(tokens) if self.images else tokens
        return mask_unscored(labels, tokens, self.unscored) if self.unscored else labels

    def logits(self, tokens: Tensor, hidden: Tensor, head: Head | None = None) -> Tensor:
        """Run the model's code after the last layer: the norm, head and any scaling or capping."""
        final = self._convention.stand_in(self._convention.theirs(to_device(hidden, self.device)))
        with self._bypassing_layers(lambda *_, **__: final), ExitStack() as hooks:
            if head is None:
                return self._forward(tokens).logits
            module = output_head(self.skeleton)
            hooks.enter_context(module.register_forward_pre_hook(lambda _, x: head.inputs(x[0])))
            changed = {f"{self.inventory.head.module}.weight": head.weight}
            return self._forward(tokens, changed=changed).logits

    def head_inputs(self, batch: Batch) -> Tensor:
        seen = []

        def record(x: Tensor) -> Tensor:
            seen.append(x)
            raise Stop

        with suppress(Stop):
            self.logits(batch.tokens, batch.hidden, Head(torch.empty(0), record))
        return seen[0]

    def log_probabilities(self, states: HiddenStates) -> Iterator[Tensor]:
        """Yield one [length, vocabulary] tensor for each sequence."""
        if head := states.head:
            head = head._replace(weight=head.weight.to(self.device, self.inventory.dtype))
        for batch in states:
            for tokens, hidden in zip(batch.tokens, batch.hidden, strict=True):
                yield self.logits(tokens[None], hidden[None], head)[0].float().log_softmax(-1)

    def weight(self, linear: Linear) -> Tensor:
        return self.matrix(linear).to(self.inventory.dtype)

    def _with_images(self, images: Images, tokens: Tensor) -> Batch:
        """Embed a sequence with images. It is cached, as the vision encoder can be very slow."""
        if (key := tokens.numpy().tobytes()) not in self._seen:
            inputs = images.inputs(tokens[0], self.device, self.inventory.dtype)
            self._seen[key] = self._record_calls(tokens, inputs)
        return self._seen[key]

    def _record_calls(self, tokens: Tensor, images: dict[str, Any]) -> Batch:
        convention, inputs, arguments = self._convention, [], []

        def record(index: int, *args: Any, **kwargs: Any) -> Any:
            inputs.append(args[0] if args else kwargs.pop("hidden_states"))
            arguments.append((args[1:], mark_shared(kwargs)))
            if index == len(self.layers) - 1:
                raise Stop
            # If a layer returns zeros, the next one's input is just what the model adds between
            # them.
            return convention.stand_in(torch.zeros_like(inputs[0]) if images else inputs[0])

        with self._bypassing_layers(record), suppress(Stop):
            self._forward(tokens, images, self._vision_parameters if images else {})
        added = {
            i: keep(convention.ours(x)) for i, x in enumerate(inputs[1:]) if images and x.any()
        }
        return Batch(tokens, keep(convention.ours(inputs[0])), arguments, added=added)

    @cached_property
    def _convention(self) -> Convention:
        """Find how the model passes hidden states between layers, by trying each convention."""
        failures = []
        for convention in CONVENTIONS:
            if not (failure := self._failure_under(convention)):
                return convention
            failures.append(failure)
        raise Refusal(
            f"{type(self.skeleton).__name__} can't be run one layer at a time: {failures[0]}.",
            "Choose another model.",
        )

    def _failure_under(self, convention: Convention) -> str | None:
        tokens, parameters = torch.zeros(1, 3, dtype=torch.long), self.outer_parameters
        shapes = []

        def bypass(_: int, *args: Any, **kwargs: Any) -> Any:
            hidden = args[0] if args else kwargs["hidden_states"]
            shapes.append(convention.ours(hidden).shape[:2])
            return convention.stand_in(hidden)

        def stop(_: Any, args: Any) -> None:
            shapes.append(args[0].shape[:2])
            raise Stop

        at_the_head = output_head(self.skeleton).register_forward_pre_hook(stop)
        try:
            with at_the_head, self._bypassing_layers(bypass), suppress(Stop):
                self._forward(tokens, changed=parameters)
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, IndexError, TypeError, ValueError, RuntimeError) as error:
            return f"{type(error).__name__}: {error}"
        if shapes == [tokens.shape] * (len(self.layers) + 1):
            return None
        return "it doesn't pass each token through each layer once"

    def _forward(
        self,
        tokens: Tensor,
        images: Mapping[str, Any] | None = None,
        changed: Mapping[str, Tensor] | None = None,
    ) -> Any:
        # A model takes its device from its first parameter, which may be the vision encoder's.
        first, like = next(self.skeleton.named_parameters())
        parameters = {first: torch.empty(0, dtype=like.dtype, device=self.device)}
        parameters |= self.outer_parameters | dict(changed or {})
        inputs = {"input_ids": tokens.to(self.device), "use_cache": False, **(images or {})}
        with NativeArithmetic():
            return torch.func.functional_call(
                self.skeleton, parameters, (), inputs, tie_weights=False
            )

    @contextmanager
    def _bypassing_layers(self, forward: Callable[..., Any]) -> Iterator[None]:
        """Replace each layer's `forward`, keeping the modules so that their attributes remain."""
        for index, layer in enumerate(self.layers):
            layer.forward = partial(forward, index)
        try:
            yield
        finally:
            for layer in self.layers:
                del layer.forward

    @cached_property
    def outer_parameters(self) -> dict[str, Tensor]:
        """Load the text parameters outside the layers: embeddings, the final norm and the head."""
        model = self.skeleton
        names = {module: name for name, module in model.named_modules()}
        parts = (names[text_model(model)], names[output_head(model)])
        inside = tuple(name and f"{name}." for name in parts)
        return self._read_outside_layers(name for name in self._state if name.startswith(inside))

    @cached_property
    def _vision_parameters(self) -> dict[str, Tensor]:
        """Load the remaining parameters outside the layers, which only images need."""
        return self._read_outside_layers(self._state.keys() - self.outer_parameters.keys())

    def _read_outside_layers(self, names: Iterable[str]) -> dict[str, Tensor]:
        ties = self.skeleton.get_expanded_tied_weights_keys(all_submodels=True)
        origins = {
            name: name if name in self.stored_parameters else ties.get(name, name)
            for name in names
            if not name.startswith(f"{self._stack}.")
        }
        loaded = self.read(tuple(origins.values()))
        return {name: loaded[origin] for name, origin in origins.items()}


def _equal(a: Any, b: Any) -> bool:
    (left, left_shape), (right, right_shape) = tree_flatten(a), tree_flatten(b)
    # Layers are mostly handed the very same objects, so compare each pair once.
    pairs = {(id(x), id(y)): (x, y) for x, y in zip(left, right, strict=False)}
    return left_shape == right_shape and all(
        torch.equal(x, y)
        if isinstance(x, Tensor) and isinstance(y, Tensor)
        else x is y or (isinstance(x, Carried) and x == y)
        for x, y in pairs.values()
    )
