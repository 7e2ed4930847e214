"""Running a layer while keeping the outputs that no fold may change."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from quant_pipeline.models.layer import Batch, FusedLinears, Layer, LayerHook, Transform


class LayerOutputs(LayerHook):
    """`outputs` has those of a layer's attention and MLP, of each linear in `untouched`, and the
    layer's whole update, in the order of their making.
    """

    def __init__(self, layer: Layer, batch: Batch, untouched: set[str]) -> None:
        self._untouched = untouched
        self.outputs: dict[str, Tensor] = {}
        with ExitStack() as hooks:
            for name, child in layer.module.named_children():
                if any(one.module.startswith(f"{layer.name}.{name}.") for one in layer.linears):
                    record = partial(self._record, f"{layer.name}.{name}")
                    hooks.enter_context(child.register_forward_hook(record))
            self.hidden = layer.call(batch, self)
        self.outputs[layer.name] = self.hidden - batch.hidden.to(self.hidden.device)

    def linear(self, fused: FusedLinears, x: Tensor, multiply: Transform) -> Tensor:
        linear, output = fused[0], multiply(x)
        # Which tokens an expert gets depends on the router, so its outputs don't line up.
        if linear.expert is None and linear.weight in self._untouched:
            self.outputs[linear.name] = output.clone()
        if linear.name.endswith(".v_proj"):
            # Most attention rests on the first token, whose value is nearly zero only because
            # large terms cancel. Sound rounding can upset that, and every token would show it.
            output[:, 0] = 0
        return output

    def _record(self, name: str, _module: Any, _inputs: Any, output: Any) -> None:
        self.outputs[name] = (output if isinstance(output, Tensor) else output[0]).clone()
