"""Run a model's first MTP layer on its last hidden states, as speculative decoding does."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from quant_pipeline.checkpoint.files import REFETCH, TensorInfo
from quant_pipeline.devices.copies import to_device
from quant_pipeline.errors import Refusal
from quant_pipeline.models.decoding import read_plain
from quant_pipeline.models.mtp import MtpLayout
from quant_pipeline.runtime.arithmetic import call_natively
from quant_pipeline.runtime.layer import Batch, HiddenStates, Overlay
from quant_pipeline.runtime.lazy import LazyTensors
from quant_pipeline.runtime.memory import keep
from quant_pipeline.runtime.streaming import StreamedModel


class MtpModel(StreamedModel):
    """A model whose only layer is the MTP layer's block, under the name of its template.

    The overlays that it takes have the MTP layer's own names.
    """

    def __init__(self, model: StreamedModel, layout: MtpLayout) -> None:
        self.model, self.layout = model, layout
        super().__init__(model.folder, str(model.device))

    @property
    def outer_parameters(self) -> dict[str, Tensor]:  # type: ignore[override]
        return self.model.outer_parameters

    def draft(self, states: HiddenStates, overlay: Overlay | None = None) -> Iterator[Tensor]:
        """Yield each sequence's draft log probabilities, from the last decoder layer's output.

        Row i has seen the tokens up to i + 1, as the model's own row i + 1 has, so there is one row
        fewer than there are tokens.
        """
        overlay = overlay or Overlay()
        embedded = self.embed(torch.cat([batch.tokens for batch in states]))
        last = torch.cat([batch.hidden for batch in states])
        parts = zip(embedded, last.split([len(batch.tokens) for batch in embedded]), strict=True)
        join = self.joiner(overlay.tensors)
        inputs = HiddenStates([join(replace(batch, hidden=hidden)) for batch, hidden in parts])
        with self.layer(self.layout.index, self._for_template(overlay)) as block:
            outputs = block.run(inputs)
        normalize = self._norm(self.layout.modules.final_norm, overlay.tensors)
        head = states.head.weight if states.head else self._outer(self.inventory.head.module)
        head = head.to(self.device, self.inventory.dtype)
        for hidden in (hidden for batch in outputs for hidden in batch.hidden):
            x = normalize(to_device(hidden[:-1], self.device))
            x = states.head.inputs(x) if states.head else x
            yield call_natively(F.linear, x, head).float().log_softmax(-1)

    def joiner(self, changed: Mapping[str, Tensor]) -> Callable[[Batch], Batch]:
        """Return the function that turns the last decoder layer's output into the block's input."""
        modules, width = self.layout.modules, self.inventory.head.columns
        embedding_norm = self._norm(modules.embedding_norm, changed)
        hidden_norm = self._norm(modules.hidden_norm, changed)
        projection = self._weight(modules.projection, changed, (width, 2 * width))
        # Some files hold copies of the embeddings and the head, but engines use the model's own.
        module = self.skeleton.get_input_embeddings()
        embeddings = self._outer(
            next(n for n, one in self.skeleton.named_modules() if one is module)
        )

        def join(batch: Batch) -> Batch:
            following = embeddings[batch.tokens.roll(-1, 1).to(self.device)]
            if self.layout.is_numbered:  # vLLM's classes for these blank the first position.
                following[:, 0] = 0
            both = embedding_norm(following), hidden_norm(self.head_inputs(batch))
            hidden = call_natively(F.linear, torch.cat(both, -1), projection)
            return Batch(batch.tokens, keep(hidden), batch.arguments)

        return join

    def _read_headers(self) -> dict[str, TensorInfo]:
        layout, headers = self.layout, self.model.headers
        return {layout.in_template(n): headers[n] for n in headers if layout.is_in_block(n)}

    def _for_template(self, overlay: Overlay) -> Overlay:
        layout, tensors = self.layout, overlay.tensors
        names = filter(layout.is_in_block, tensors)
        return Overlay(
            LazyTensors({layout.in_template(n): partial(tensors.__getitem__, n) for n in names}),
            {layout.in_template(name): transform for name, transform in overlay.inputs.items()},
            overlay.cache_scales,
        )

    def _norm(self, name: str, changed: Mapping[str, Tensor]) -> Callable[[Tensor], Tensor]:
        """Return one of the MTP layer's norms. They are of the class of the model's final norm."""
        like = self.skeleton.get_submodule(f"{self._stack.rpartition('.')[0]}.norm")
        weight = self._weight(name, changed, like.weight.shape)
        return partial(torch.func.functional_call, like, {"weight": weight})

    def _weight(self, module: str, changed: Mapping[str, Tensor], shape: tuple[int, ...]) -> Tensor:
        name = f"{module}.weight"
        weight = changed[name] if name in changed else read_plain(self.model.headers[name])
        if weight.shape != shape:
            raise Refusal(f"{name} has shape {tuple(weight.shape)}, not {tuple(shape)}.", REFETCH)
        return weight.to(self.device, self.inventory.dtype)

    def _outer(self, module: str) -> Tensor:
        return self.outer_parameters[f"{module}.weight"]
