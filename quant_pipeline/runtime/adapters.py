"""Run a model with a LoRA adapter, as a server does."""

from dataclasses import replace
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from quant_pipeline.checkpoint.adapter import Adapter
from quant_pipeline.checkpoint.files import read_tensor
from quant_pipeline.models.adapters import adapted_linears
from quant_pipeline.models.inventory import Linear
from quant_pipeline.runtime.layer import Overlay, Overlays, Transform
from quant_pipeline.runtime.lazy import LazyTensors, merged
from quant_pipeline.runtime.streaming import StreamedModel


def with_adapter(model: StreamedModel, adapter: Adapter, overlays: Overlays | None) -> Overlays:
    """Return overlays that also apply the adapter. `overlays` is None for the original model.

    An adapter reads a linear layer's input before that is quantized. Routers and routed experts
    don't run as single linear layers, so there it is added to the weights.
    """
    linears = adapted_linears(adapter, model.inventory)

    def factors(module: str) -> tuple[Tensor, Tensor]:
        a, b = (read_tensor(adapter.headers[adapter.factors[module][part]]) for part in "AB")
        return a.to(model.device).float(), b.to(model.device).float() * adapter.scaling(module)

    def summed(base: Overlay, module: str, linear: Linear) -> Tensor:
        is_replaced = linear.weight in base.tensors
        weight = base.tensors[linear.weight] if is_replaced else model.weight(linear)
        a, b = factors(module)
        return weight.to(model.device).float() + b @ a

    def overlay(index: int) -> Overlay:
        base, weights = overlays(index) if overlays else Overlay(), {}
        added: dict[str, Transform] = {}
        for module, linear in linears.items():
            if linear.layer == index and (linear.kept or linear.expert is not None):
                weights[linear.weight] = partial(summed, base, module, linear)
            elif linear.layer == index:
                added[linear.name] = partial(_low_rank, *factors(module))
        return replace(base, tensors=merged(base.tensors, LazyTensors(weights)), added=added)

    return overlay


def _low_rank(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    return F.linear(F.linear(x.float(), a), b).to(x.dtype)
