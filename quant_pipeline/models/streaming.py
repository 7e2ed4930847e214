"""A model that is read from its files one decoder layer at a time."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from quant_pipeline.checkpoint.files import REFETCH, read_headers, read_tensor
from quant_pipeline.errors import Refusal, SourceChanged
from quant_pipeline.fs.files import file_state
from quant_pipeline.models.arithmetic import NativeArithmetic
from quant_pipeline.models.inventory import Linear, take_inventory
from quant_pipeline.models.layer import Batch, Head, HiddenStates, Layer, Overlay
from quant_pipeline.models.memory import batch_size, keep
from quant_pipeline.models.skeleton import build_skeleton, decoder_layers


class Stop(Exception):
    """Ends a forward pass that has given all that was wanted of it."""


class StreamedModel:
    def __init__(
        self, folder: Path, device: str, tensors: Mapping[str, Tensor] | None = None
    ) -> None:
        """`tensors`, by checkpoint name, stands in for the folder's own if given."""
        self.folder = folder
        self.device = torch.device(device)
        self.skeleton = build_skeleton(folder)
        self.headers = read_headers(folder)
        self._stamps = {file: _stamp(file) for file in {one.file for one in self.headers.values()}}
        self.source_bytes = sum(info.end - info.start for info in self.headers.values())
        self._tensors = tensors
        self._names = set(self.headers if tensors is None else tensors)
        self.inventory = take_inventory(folder, self.skeleton, sorted(self._names))
        self._stack, self.layers = decoder_layers(self.skeleton)
        self._state = self.skeleton.state_dict()
        self._reader = ThreadPoolExecutor(1)
        self._prefetched: dict[int, Future[dict[str, Tensor]]] = {}
        for module in self.skeleton.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if not buffer.is_meta:
                    setattr(module, name, buffer.to(self.device))

    def layer_name(self, index: int) -> str:
        return f"{self._stack}.{index}"

    def layer(self, index: int, overlay: Overlay | None = None) -> Layer:
        """Load one layer, and start reading the next one while this one is in use."""
        name = self.layer_name(index)
        ready = self._prefetched.pop(index, None)
        parameters = ready.result() if ready else self._read(f"{name}.")
        self._prefetched.clear()
        if index + 1 < len(self.layers):
            upcoming = self._reader.submit(self._read, f"{self.layer_name(index + 1)}.")
            self._prefetched[index + 1] = upcoming
        layer = Layer(
            index,
            name,
            self.layers[index],
            self.device,
            [linear for linear in self.inventory.linears.values() if linear.layer == index],
            {n: view for n, view in self.inventory.views.items() if view.parameter in parameters},
            {key: tensor.to(self.device) for key, tensor in parameters.items()},
        )
        return layer if overlay is None else layer.with_overlay(overlay)

    def embed(self, tokens: Tensor) -> HiddenStates:
        """The first layer's input, with the mask and positions that each layer is given."""
        batches: list[Batch] = []
        for chunk in tokens.split(batch_size(tokens.shape[1], self.device)):
            hidden, arguments = self._record_calls(chunk)
            # Masks and positions rarely depend on the tokens, and then one copy serves all.
            if batches and _equal(arguments, batches[-1].arguments):
                arguments = batches[-1].arguments
            batches.append(Batch(chunk, keep(hidden), arguments))
        return HiddenStates(batches)

    def logits(self, tokens: Tensor, hidden: Tensor, head: Head | None = None) -> Tensor:
        """The model's own ending, after the last layer: norm, head and any scaling or capping."""
        final = hidden.to(self.device)
        with self._bypassing_layers(lambda *_, **__: final), ExitStack() as hooks:
            if head is None:
                return self._forward(tokens).logits
            module = self.skeleton.get_output_embeddings()
            hooks.enter_context(module.register_forward_pre_hook(lambda _, x: head.inputs(x[0])))
            changed = {f"{self.inventory.head.module}.weight": head.weight}
            return self._forward(tokens, changed).logits

    def head_inputs(self, batch: Batch) -> Tensor:
        seen = []

        def record(x: Tensor) -> Tensor:
            seen.append(x)
            raise Stop

        with suppress(Stop):
            self.logits(batch.tokens, batch.hidden, Head(torch.empty(0), record))
        return seen[0]

    def log_probabilities(self, states: HiddenStates) -> Iterator[Tensor]:
        """One [length, vocabulary] tensor for each sequence."""
        if head := states.head:
            head = head._replace(weight=head.weight.to(self.device, self.inventory.dtype))
        for batch in states:
            for tokens, hidden in zip(batch.tokens, batch.hidden, strict=True):
                yield self.logits(tokens[None], hidden[None], head)[0].float().log_softmax(-1)

    def weight(self, linear: Linear) -> Tensor:
        """One matrix, read without the rest of its layer or of its 3-D tensor."""
        if (info := self.headers.get(linear.source)) is None:
            raise Refusal(f"The files in {self.folder} lack {linear.source}.", REFETCH)
        view = self.inventory.views[linear.weight] if len(info.shape) == 3 else None
        if view and view.expert is not None:
            size = (info.end - info.start) // (info.shape[0] * view.parts)
            start = info.start + size * (view.expert * view.parts + view.part)
            shape = (info.shape[1] // view.parts, info.shape[2])
            info = replace(info, shape=shape, start=start, end=start + size)
        _refuse_other_shape(linear.weight, info.shape, (linear.rows, linear.columns))
        return read_tensor(info).to(self.device, self.inventory.dtype)

    def _record_calls(self, tokens: Tensor) -> tuple[Tensor, list[Any]]:
        inputs, arguments = [], []

        def record(index: int, *args: Any, **kwargs: Any) -> Tensor:
            inputs.append(args[0] if args else kwargs.pop("hidden_states"))
            arguments.append((args[1:], kwargs))
            if index == len(self.layers) - 1:
                raise Stop
            return inputs[0]

        with self._bypassing_layers(record), suppress(Stop):
            self._forward(tokens)
        return inputs[0], arguments

    def _forward(self, tokens: Tensor, changed: Mapping[str, Tensor] | None = None) -> Any:
        parameters = self.outer_parameters | dict(changed or {})
        inputs = {"input_ids": tokens.to(self.device), "use_cache": False}
        with NativeArithmetic():
            return torch.func.functional_call(
                self.skeleton, parameters, (), inputs, tie_weights=False
            )

    @contextmanager
    def _bypassing_layers(self, forward: Callable[..., Tensor]) -> Iterator[None]:
        """The layers stay in place, so that the model still finds their attributes."""
        for index, layer in enumerate(self.layers):
            layer.forward = partial(forward, index)
        try:
            yield
        finally:
            for layer in self.layers:
                del layer.forward

    @cached_property
    def outer_parameters(self) -> dict[str, Tensor]:
        """What a text needs outside the layers: embeddings, the final norm and the head."""
        model = self.skeleton
        names = {module: name for name, module in model.named_modules()}
        inside = tuple(
            f"{names[part]}." for part in (model.get_decoder(), model.get_output_embeddings())
        )
        ties = model.get_expanded_tied_weights_keys(all_submodels=True)
        stored = {s.parameter for n, s in self.inventory.views.items() if n in self._names}
        origins = {
            name: name if name in stored else ties.get(name, name)
            for name in self._state
            if name.startswith(inside) and not name.startswith(f"{self._stack}.")
        }
        read = self._read(tuple(origins.values()))
        loaded = {name: tensor.to(self.device) for name, tensor in read.items()}
        return {name: loaded[origin] for name, origin in origins.items()}

    def _read(self, prefix: str | tuple[str, ...]) -> dict[str, Tensor]:
        parameters = {
            name: torch.empty_like(like, device="cpu")
            for name, like in self._state.items()
            if name.startswith(prefix)
        }
        unfilled = {name: tensor.numel() for name, tensor in parameters.items()}
        for name, view in self.inventory.views.items():
            if view.parameter in parameters and name in self._names:
                place = view.view(parameters[view.parameter])
                stored = self._tensors[name] if self._tensors else read_tensor(self.headers[name])
                _refuse_other_shape(name, stored.shape, place.shape)
                place.copy_(stored)
                unfilled[view.parameter] -= place.numel()
        self.refuse_if_changed()
        if missing := [name for name, count in unfilled.items() if count > 0]:
            raise Refusal(f"The files in {self.folder} lack {missing[0]}.", REFETCH)
        return parameters

    def refuse_if_changed(self) -> None:
        """So that no layer is calibrated, and kept for a resumed run, from other weights."""
        if self._tensors is None and any(_stamp(f) != old for f, old in self._stamps.items()):
            raise SourceChanged(self.folder)


def _refuse_other_shape(name: str, stored: tuple[int, ...], implied: tuple[int, ...]) -> None:
    if stored != implied:
        cause = f"{name} has shape {tuple(stored)}, but config.json implies {tuple(implied)}."
        raise Refusal(cause, REFETCH)


def _stamp(file: Path) -> str | None:
    return file_state(file).stamp if file.exists() else None


def _equal(a: Any, b: Any) -> bool:
    (left, left_shape), (right, right_shape) = tree_flatten(a), tree_flatten(b)
    # Layers are mostly handed the very same objects, so compare each pair once.
    pairs = {(id(x), id(y)): (x, y) for x, y in zip(left, right, strict=False)}
    return left_shape == right_shape and all(
        torch.equal(x, y) if isinstance(x, Tensor) and isinstance(y, Tensor) else x is y
        for x, y in pairs.values()
    )
