"""Running a layer while keeping the outputs that no fold may change."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from quant_pipeline.checkpoint.names import ROW_PARALLEL
from quant_pipeline.checks.numbers import limits
from quant_pipeline.models.layer import Batch, FusedLinears, Layer, LayerHook, Transform


class LayerOutputs(LayerHook, TorchFunctionMode):
    """`outputs` has, in the order of their making, those of a layer's attention and MLP, of its
    routers and experts and of each linear in `untouched`; its attention scores; and its update.
    """

    def __init__(
        self, layer: Layer, batch: Batch, untouched: set[str], like: "LayerOutputs | None" = None
    ) -> None:
        """Tokens are routed as in `like`, so that the experts' outputs line up with its own."""
        super().__init__()
        self._untouched, self._like, self._running = untouched, like, layer.name
        self.outputs: dict[str, Tensor] = {}
        with ExitStack() as hooks, self:
            for name, child in layer.module.named_children():
                if any(one.module.startswith(f"{layer.name}.{name}.") for one in layer.linears):
                    record = partial(self._record, f"{layer.name}.{name}")
                    hooks.enter_context(child.register_forward_hook(record))
            self.hidden = layer.call(batch, self)
        self.outputs[layer.name] = self.hidden - batch.hidden.to(self.hidden.device)

    def linear(self, fused: FusedLinears, x: Tensor, multiply: Transform) -> Tensor:
        linear, output = fused[0], multiply(x)
        self._running = linear.name.rpartition(".")[0]
        if linear.expert is not None:
            if linear.name.endswith(ROW_PARALLEL) and len(output) >= limits.ENOUGH_TOKENS:
                self.outputs[self._running] = output.clone()
        elif linear.kept == "router" or linear.weight in self._untouched:
            self.outputs[linear.name] = output.clone()
        if linear.kept == "router" and self._like:
            return self._like.outputs[linear.name].clone()
        if linear.name.endswith(".v_proj"):
            # Most attention rests on the first token, whose value is nearly zero only because
            # large terms cancel. Sound rounding can upset that, and every token would show it.
            output[:, 0] = 0
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            queries, keys = args[:2]
            scores = queries @ keys.repeat_interleave(queries.shape[1] // keys.shape[1], 1).mT
            # Softmax ignores what all of a query's scores share.
            scores = (scores - scores.mean(-1, keepdim=True)).transpose(1, 2).flatten(2)
            self.outputs[f"{self._running} scores"] = scores
        return func(*args, **(kwargs or {}))

    def _record(self, name: str, _module: Any, _inputs: Any, output: Any) -> None:
        self.outputs[name] = (output if isinstance(output, Tensor) else output[0]).clone()
