"""Run a decoder layer, and record the intermediate outputs that no valid fold can change."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from quant_pipeline.checkpoint.names import ROW_PARALLEL
from quant_pipeline.inspector.numbers import limits
from quant_pipeline.runtime.experts import Routing
from quant_pipeline.runtime.layer import Batch, FusedLinears, Layer, ProbeHook, Transform

Route = tuple[Tensor, Tensor]


class LayerOutputs(ProbeHook, TorchFunctionMode):
    """Runs a layer and fills `outputs`, in the order in which they are computed.

    It records the outputs of the attention, the MLP, the routers, the experts and each linear layer
    in `untouched`. It also records the attention scores, and what the layer adds to the residual
    stream.
    """

    def __init__(
        self, layer: Layer, batch: Batch, untouched: set[str], like: "LayerOutputs | None" = None
    ) -> None:
        """Route tokens as in the run `like`, so that the experts' outputs are comparable."""
        super().__init__()
        self._untouched, self._like, self._running = untouched, like, layer.name
        self._experts = layer.experts
        self.outputs: dict[str, Tensor] = {}
        # For each experts module, the experts that this layer chose for each token, and their
        # weights.
        self.routes: dict[str, Route] = {}
        with ExitStack() as hooks, self:
            for name, child in layer.module.named_children():
                if any(lin.module.startswith(f"{layer.name}.{name}.") for lin in layer.linears):
                    record = partial(self._record, f"{layer.name}.{name}")
                    hooks.enter_context(child.register_forward_hook(record))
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
            # Most attention goes to the first token (the attention sink), whose value is near zero
            # only because large terms cancel. Correct quantization can upset that balance, which
            # would then show in every token, so the value is zeroed.
            output[:, 0] = 0
        return output

    def experts(self, routing: Routing, run: Callable[[Routing], Tensor]) -> Tensor:
        """Send the last few tokens to every expert too, and discard those extra outputs.

        Among hundreds of experts, most would otherwise receive too few probe tokens to be compared.
        """
        assert self._experts
        x, count = routing.x, self._experts.count
        chosen, weights = self._route(self._experts.name, (routing.experts, routing.weights))
        top_k, last = chosen.shape[1], x[-limits.ENOUGH_TOKENS :]
        groups = torch.arange(count + -count % top_k, device=x.device).view(-1, top_k) % count
        more = groups.repeat_interleave(len(last), 0)
        inputs = torch.cat([x, last.repeat(len(groups), 1)])
        weights = torch.cat([weights, weights.new_ones(more.shape)])
        return run(Routing(inputs, torch.cat([chosen, more]), weights))[: len(x)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            queries, keys = args[:2]
            scores = queries @ keys.repeat_interleave(queries.shape[1] // keys.shape[1], 1).mT
            # Softmax is unchanged by a constant added to a query's scores, so remove the mean.
            scores = (scores - scores.mean(-1, keepdim=True)).transpose(1, 2).flatten(2)
            self.outputs[f"{self._running} scores"] = scores
        return func(*args, **(kwargs or {}))

    def rerouted(self, experts: str) -> float:
        """Return the fraction of tokens that this layer routes differently from `like`."""
        return self._is_rerouted(experts).float().mean().item()

    def _is_rerouted(self, experts: str) -> Tensor:
        chosen, reference = (run.routes[experts][0] for run in (self, self._like or self))
        return (chosen != reference).any(-1, keepdim=True)

    def _route(self, experts: str, route: Route) -> Route:
        """Record this layer's routing, and return that of `like` to be used instead.

        The router's scores already come from `like`, but a bias on them can change the choice.
        """
        # Sort the choices, so that each expert receives its tokens in the same rows in every run.
        chosen, order = route[0].sort()
        self.routes[experts] = route = chosen, route[1].gather(-1, order)
        rerouted, reference = self._is_rerouted(experts), (self._like or self).routes[experts]
        return reference[0], torch.where(rerouted, reference[1], route[1])

    def _record(self, name: str, _module: Any, _inputs: Any, output: Any) -> None:
        self.outputs[name] = (output if isinstance(output, Tensor) else output[0]).clone()
