"""Running a layer while keeping the outputs that no fold may change."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from quant_pipeline.checkpoint.names import ROW_PARALLEL
from quant_pipeline.inspector.numbers import limits
from quant_pipeline.runtime.layer import Batch, FusedLinears, Layer, LayerHook, Transform

Route = tuple[Tensor, Tensor]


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
        # By the experts' module: those that this layer itself chose for each token, and weights.
        self.routes: dict[str, Route] = {}
        with ExitStack() as hooks, self:
            for name, child in layer.module.named_children():
                if any(one.module.startswith(f"{layer.name}.{name}.") for one in layer.linears):
                    record = partial(self._record, f"{layer.name}.{name}")
                    hooks.enter_context(child.register_forward_hook(record))
            counts = {
                one.module.rsplit(".", 2)[0]: one.expert + 1
                for one in layer.linears
                if one.expert is not None
            }
            for name, count in counts.items():
                experts = layer.module.get_submodule(name.removeprefix(f"{layer.name}."))
                hooks.enter_context(
                    _reaching_every_expert(experts, count, partial(self._route, name))
                )
            self.hidden, self.carried = layer.outputs(batch, self)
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

    def rerouted(self, experts: str) -> float:
        """The share of tokens that this layer would send to other experts than `like` does."""
        return self._strays(experts).float().mean().item()

    def _strays(self, experts: str) -> Tensor:
        own, theirs = (one.routes[experts][0] for one in (self, self._like or self))
        return (own != theirs).any(-1, keepdim=True)

    def _route(self, experts: str, route: Route) -> Route:
        """The router's scores are `like`'s already, but a bias on them can change the choice."""
        # In any other order, an expert would get the same tokens in other rows.
        chosen, order = route[0].sort()
        self.routes[experts] = route = chosen, route[1].gather(-1, order)
        strays, theirs = self._strays(experts), (self._like or self).routes[experts]
        return theirs[0], torch.where(strays, theirs[1], route[1])

    def _record(self, name: str, _module: Any, _inputs: Any, output: Any) -> None:
        self.outputs[name] = (output if isinstance(output, Tensor) else output[0]).clone()


@contextmanager
def _reaching_every_expert(
    experts: Any, count: int, route: Callable[[Route], Route]
) -> Iterator[None]:
    """Among hundreds of experts, most would get too few of the probe's tokens, or none.

    So each is also sent the last few, and what it makes of those is left out of the result.
    """
    forward = experts.forward

    def with_more(x: Tensor, *routing: Tensor) -> Tensor:
        if not routing:  # Llama 4's router has done the sending.
            return forward(x)
        chosen, weights = route((routing[0], routing[1]))
        each, last = chosen.shape[1], x[-limits.ENOUGH_TOKENS :]
        groups = torch.arange(count + -count % each, device=x.device).view(-1, each) % count
        more = groups.repeat_interleave(len(last), 0)
        inputs = torch.cat([x, last.repeat(len(groups), 1)])
        weights = torch.cat([weights, weights.new_ones(more.shape)])
        return forward(inputs, torch.cat([chosen, more]), weights)[: len(x)]

    experts.forward = with_more
    try:
        yield
    finally:
        del experts.forward
