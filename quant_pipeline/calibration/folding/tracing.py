"""Discover how a decoder layer is wired by running it, so that no architecture has to be listed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, dropwhile, groupby
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from quant_pipeline.calibration.folding.folds import Fold, Link, folded_tensors
from quant_pipeline.models.skeleton import layer_kind
from quant_pipeline.runtime.experts import Routing
from quant_pipeline.runtime.layer import (
    Batch,
    FusedLinears,
    Layer,
    LayerHook,
    Overlay,
    ProbeHook,
    Transform,
    address,
)
from quant_pipeline.runtime.lazy import LazyTensors
from quant_pipeline.runtime.streaming import StreamedModel

# This relative error is far above float32 noise, and far below the effect of a wrong fold.
TOLERANCE = 2e-3


@dataclass(frozen=True)
class Wiring:
    """The data flow between the linear layers of one decoder layer.

    A group is the linear layers that read the same input tensor, and its leader is its first
    member. Input statistics are stored under the leader's name.
    """

    # The groups, in the order that the forward pass reaches them. Routed experts come last.
    inputs: list[tuple[str, ...]]
    # Linear layers whose output is added directly to the residual stream, times `writer_gain`.
    writers: list[str]
    links: list[Link]
    # Linear layers outside the experts that the forward pass never called.
    unreached: list[str]
    # Linear layers that are called more than once, and so have no single place in the order.
    repeated: list[str]
    writer_gain: float = 1.0
    # The roles of a routed expert's first and second matmul. It is empty unless the experts
    # receive the tokens as they are, and not scaled by the router as in Llama 4.
    expert_roles: list[str] = field(default_factory=list)
    # The factor applied to the experts' output before the residual add, or 0 if that is not linear.
    experts_gain: float = 0.0
    # The linear layers outside the experts that the forward pass reaches after the experts.
    after_experts: list[str] = field(default_factory=list)

    @property
    def attention_input(self) -> str:
        """The leader of the first group. Attention comes first, so that input yields keys and
        values.
        """
        return self.inputs[0][0]

    def leaders(self, linears: set[str]) -> set[str]:
        """Return the leader of each group that contains any of these linear layers."""
        return {group[0] for group in self.inputs if linears.intersection(group)}

    def sharing_inputs_with(self, linears: list[str]) -> set[str]:
        return {name for group in self.inputs if {*linears} & {*group} for name in group}

    def without_links_to(self, linears: set[str]) -> "Wiring":
        free = (link for link in self.links if linears.isdisjoint((link.producer, *link.readers)))
        return replace(self, links=list(free))

    def renumbered(self, old: int, new: int) -> "Wiring":
        """Return this wiring with its names changed from layer `old` to layer `new`."""

        def rename(value: Any) -> Any:
            if isinstance(value, str):
                return value.replace(f".{old}.", f".{new}.", 1)
            if isinstance(value, list | tuple):
                return type(value)(map(rename, value))
            if isinstance(value, Link | Wiring):
                return type(value)(**{key: rename(item) for key, item in vars(value).items()})
            return value

        return rename(self)


class Recorder(ProbeHook):
    """Records the input and output of each linear layer.

    Given a baseline, it feeds each linear layer the baseline's input instead, so that a
    perturbation is seen only by its direct readers.
    """

    def __init__(self, baseline: "Recorder | None" = None) -> None:
        self.baseline = baseline
        self.inputs: dict[FusedLinears, Tensor] = {}
        self.outputs: dict[FusedLinears, Tensor] = {}
        self.repeated: set[FusedLinears] = set()
        self.routing: Routing | None = None

    def route(self, routing: Routing) -> None:
        self.routing = routing

    def linear(self, fused: FusedLinears, x: Tensor, multiply: Transform) -> Tensor:
        if fused in self.inputs:
            self.repeated.add(fused)
            return multiply(x)
        self.inputs[fused] = x
        y = multiply(self.baseline.inputs.get(fused, x) if self.baseline else x)
        self.outputs[fused] = y.clone()
        return y


class Tracer:
    """Traces the first layer of each kind, and renumbers its wiring for the others.

    Finding the links takes most of the forward passes, and only folding needs them.
    """

    def __init__(self, model: StreamedModel, with_links: bool = True) -> None:
        config = model.skeleton.config.get_text_config()
        self.model, self.config, self.with_links = model, config, with_links
        self.kinds = [
            (layer_kind(layer), [tensor.shape for tensor in layer.state_dict().values()])
            for layer in model.layers
        ]
        self.traced: dict[int, Wiring] = {}

    def first_of_its_kind(self, index: int) -> int:
        return self.kinds.index(self.kinds[index])

    def wiring(self, layer: Layer, probe: Batch) -> Wiring:
        first = self.first_of_its_kind(layer.index)
        if first not in self.traced:
            example = layer if first == layer.index else self.model.layer(first)
            # Noise excites all channels equally, unlike a real token with a few outlier channels.
            noise = torch.randn(probe.hidden.shape, generator=torch.Generator().manual_seed(0))
            probe = replace(probe, hidden=noise.to(layer.device))
            head_size = _head_size(example, self.config)
            self.traced[first] = trace(example, probe, head_size, self.with_links)
        return self.traced[first].renumbered(first, layer.index)


def _head_size(layer: Layer, config: Any) -> int:
    """Return the layer's attention head size, which varies between layers in Gemma 4."""
    sizes = (getattr(part, "head_dim", None) for part in (*layer.module.children(), config))
    return next(filter(None, sizes), None) or (
        config.hidden_size // getattr(config, "num_attention_heads", 1)
    )


def trace(layer: Layer, probe: Batch, head_size: int, with_links: bool = True) -> Wiring:
    """Run the layer on `probe` in float32, and derive its wiring from numerical tests."""
    layer = layer.in_float32().with_few_experts()
    baseline, between = Recorder(), []
    hooks = [
        child.register_forward_pre_hook(lambda _, args: between.extend(args[:1]))
        for child in layer.module.children()
    ]
    try:
        output, carried = layer.outputs(probe, baseline)
    finally:
        for hook in hooks:
            hook.remove()

    def keeps_function(folds: list[Fold]) -> bool:
        folded = Recorder()
        changed = layer.with_overlay(Overlay(folded_tensors(layer, folds)))
        result, folded_carried = changed.outputs(probe, folded)
        # Later layers may reuse this layer's keys and values, so the fold must not change them.
        pairs = zip(tree_leaves(folded_carried), tree_leaves(carried), strict=True)
        if not all(new is old or _close(new.float(), old.float()) for new, old in pairs):
            return False
        readers = {reader for fold in folds for reader in fold.link.readers}
        return _close(result - probe.hidden, output - probe.hidden) and all(
            fused in folded.outputs and _close(folded.outputs[fused], y)
            for fused, y in baseline.outputs.items()
            if fused[0].name in readers
        )

    links = [
        link
        for producers in (_producers(layer) if with_links else ())
        for link in _find_links(layer, probe, baseline, producers, head_size, keeps_function)
    ]
    reached = {linear.role for fused in baseline.inputs for linear in fused}
    writers, gain = _residual_writers(baseline, probe.hidden, [*between, output])
    roles = expert_roles(baseline)
    return Wiring(
        shared_inputs(layer, baseline),
        writers,
        links,
        [linear.name for linear in layer.linears if linear.role not in reached],
        sorted(linear.name for fused in baseline.repeated for linear in fused),
        gain,
        roles,
        _experts_gain(layer, probe, baseline, output) if roles else 0.0,
        after_experts(baseline),
    )


def expert_roles(baseline: Recorder) -> list[str]:
    leaders = (fused[0] for fused in baseline.inputs if fused[0].expert is not None)
    roles = [*dict.fromkeys(leader.role for leader in leaders)]
    return roles if baseline.routing and len(roles) == 2 else []


def after_experts(baseline: Recorder) -> list[str]:
    later = dropwhile(lambda fused: fused[0].expert is None, baseline.inputs)
    return [linear.name for fused in later for linear in fused if linear.expert is None]


class _DoubledExpertInputs(ProbeHook):
    def linear(self, fused: FusedLinears, x: Tensor, multiply: Transform) -> Tensor:
        return multiply(x if fused[0].expert is None else 2 * x)


def _experts_gain(layer: Layer, probe: Batch, baseline: Recorder, output: Tensor) -> float:
    """Measure the factor between a change in the experts' output and in the layer's output."""
    assert baseline.routing
    usual, doubled = (
        layer.run_experts(baseline.routing, hook) for hook in (LayerHook(), _DoubledExpertInputs())
    )
    return _gain(
        (layer.call(probe, _DoubledExpertInputs()) - output).flatten(0, 1), doubled - usual
    )


def shared_inputs(layer: Layer, baseline: Recorder) -> list[tuple[str, ...]]:
    groups: dict[object, tuple[str, ...]] = {}
    for fused, x in baseline.inputs.items():
        if fused[0].expert is None:
            key = (address(x), x.numel())
            groups[key] = (*groups.get(key, ()), *(linear.name for linear in fused))
    experts = chain(*layer.experts.products) if layer.experts else ()
    # A router must not lead a group. Some routers cast their weight before the matmul, and are then
    # visible to the hooks only in float32 runs.
    routers = {linear.name for linear in layer.linears if linear.kept}
    shared = [tuple(sorted(group, key=routers.__contains__)) for group in groups.values()]
    return [*shared, *(tuple(linear.name for linear in fused) for fused in experts)]


def _residual_writers(
    baseline: Recorder, residual: Tensor, later: list[Tensor]
) -> tuple[list[str], float]:
    """Find the linear layers that add to the residual stream, and the gain that they share.

    The gain is Granite's `residual_multiplier`, and 1 in most other models.
    """
    writers, common = [], 0.0
    for fused, y in baseline.outputs.items():
        gains = (_gain(seen - residual, y) for seen in later if seen.shape == residual.shape)
        if gain := next((g for g in gains if g and common in (0, g)), 0):
            writers.append(fused[0].name)
            residual, common = residual + gain * y, gain
    return writers, common or 1.0


def _gain(change: Tensor, y: Tensor) -> float:
    """Return the scalar g for which `change` equals g * `y`, or 0 if there is none."""
    if change.shape != y.shape:
        return 0.0
    gain = float(f"{((change * y).sum() / y.square().sum()).item():.4g}")
    return gain if _close(change, gain * y) else 0.0


def _producers(layer: Layer) -> Iterator[list[str]]:
    """Yield the modules that might absorb a scale. One role of all experts is tried together."""
    for name in layer.views:
        if name.endswith(".weight") and len(layer.shape(name)) == 1:
            yield [name.removesuffix(".weight")]
    by_role = sorted(
        (linear for linear in layer.linears if not linear.kept), key=lambda linear: linear.role
    )
    for _, linears in groupby(by_role, key=lambda linear: linear.role):
        yield [linear.name for linear in linears]


def _find_links(
    layer: Layer,
    probe: Batch,
    baseline: Recorder,
    producers: list[str],
    head_size: int,
    keeps_function: Callable[[list[Fold]], bool],
) -> list[Link]:
    """Try head sizes and gain offsets until a random fold keeps the layer's function."""
    linears = {linear.name: linear for linear in layer.linears}
    width = layer.shape(f"{producers[0]}.weight")[0]
    roles = _reader_roles(layer, probe, baseline, producers)
    readers = [linear for linear in layer.linears if linear.role in roles]
    if not readers or any(linear.columns % width for linear in readers):
        return []

    def link(producer: str, head: int, offset: float | None) -> Link:
        expert = linears[producer].expert if producer in linears else None
        names = tuple(reader.name for reader in readers if expert in (None, reader.expert))
        return Link(producer, names, width, head, offset)

    generator = torch.Generator().manual_seed(0)
    scale = (0.5 + torch.rand(width, generator=generator)).to(layer.device)
    guesses = (
        [link(producer, head, offset) for producer in producers]
        for head in (head_size, width)
        for offset in ((None,) if producers[0] in linears else (0.0, 1.0))
        if width % head == 0
    )
    return next((g for g in guesses if keeps_function([Fold(guess, scale) for guess in g])), [])


def _reader_roles(layer: Layer, probe: Batch, baseline: Recorder, producers: list[str]) -> set[str]:
    """Perturb the producers' weights, and return the roles of linear layers whose input changes."""

    def double(name: str) -> Tensor:
        return 2 * layer.tensor(name) + 0.01

    doubled = LazyTensors(
        {f"{name}.weight": partial(double, f"{name}.weight") for name in producers}
    )
    disturbed = Recorder(baseline)
    layer.with_overlay(Overlay(doubled)).call(probe, disturbed)
    return {
        linear.role
        for fused, x in disturbed.inputs.items()
        if fused in baseline.inputs and not _close(x, baseline.inputs[fused])
        for linear in fused
    }


def _close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a - b).norm() <= TOLERANCE * b.norm())
