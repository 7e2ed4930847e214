"""Stand-ins for a model's weights, its batches and the other ranks, built from the config."""

import io
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from quant_pipeline.calibration.folding.folds import Link
from quant_pipeline.calibration.folding.tracing import (
    Recorder,
    Wiring,
    after_experts,
    expert_roles,
    shared_inputs,
)
from quant_pipeline.checkpoint.files import DTYPES, TensorInfo
from quant_pipeline.checkpoint.names import in_first_expert
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.preflight.estimator.ledger import Ledger
from quant_pipeline.preflight.estimator.prices import CUSTOM_OPERATOR_CALLS, tensors_in
from quant_pipeline.preflight.estimator.values import assume, assumed_loads
from quant_pipeline.runtime.layer import Batch, HiddenStates, Layer
from quant_pipeline.runtime.ranks import Packer, Ranks
from quant_pipeline.runtime.streaming import StreamedModel

T = TypeVar("T")


class UnreadModel(StreamedModel):
    """A model that needs only its config. Subclasses supply a substitute for each stored tensor."""

    def prefetch(self, prefix: str, roles: Container[str] | None = None) -> None:
        pass

    def _file(self, name: str) -> Path:
        """Return the imaginary file that holds a tensor."""
        return Path(name)

    def _read_headers(self) -> dict[str, TensorInfo]:
        inventory, state = take_inventory(self.folder, self.skeleton), self.skeleton.state_dict()
        parts = {
            linear.weight for linear in inventory.linears.values() if linear.source != linear.weight
        }
        views = inventory.views

        @cache
        def template(name: str) -> Tensor:
            return views[name].view(state[views[name].parameter])

        templates = {name: template(in_first_expert(name)) for name in views if name not in parts}
        # Assume that tensors which transformers would rearrange are stored in their final form.
        templates |= {
            name: state[name]
            for conversion in inventory.conversions
            for name in conversion.parameters
        }
        names = {getattr(torch, name): code for code, (_, name) in DTYPES.items()}
        return {
            name: TensorInfo(self._file(name), names[like.dtype], tuple(like.shape), 0, like.nbytes)
            for name, like in templates.items()
        }


class HollowModel(UnreadModel):
    def __init__(self, folder: Path, ledger: Ledger) -> None:
        self.ledger = ledger
        super().__init__(folder, str(ledger.device))
        for name, module in self.skeleton.named_modules():
            if name.endswith(".experts"):
                module.register_forward_pre_hook(self._assume_routing)

    def _file(self, name: str) -> Path:
        return self.folder  # Every file is checked for changes, so one is much quicker than many.

    @cached_property
    def expert_count(self) -> int:
        return 1 + max(linear.expert or 0 for linear in self.inventory.linears.values())

    def _assume_routing(self, _: nn.Module, args: tuple[Any, ...]) -> None:
        """Give values to the router's choices, even if they come from a table of token ids."""
        with _disable_current_modes():
            for chosen in tensors_in(args):
                if chosen.ndim == 2 and chosen.dtype in (torch.int64, torch.int32):
                    loads = assumed_loads(chosen.numel(), self.expert_count)
                    assume(self.ledger, chosen, torch.repeat_interleave(loads).view(chosen.shape))

    def embed(self, tokens: Tensor) -> HiddenStates:
        size = self.batch_size(tokens.shape[1])
        count = -(-len(tokens) // size)
        # Read these now, so that they are counted once and not for each batch.
        _ = self.outer_parameters
        with self.ledger.repeated(count):
            batches = super().embed(tokens[:size]).batches
        return _SameBatches(batches * count, ledger=self.ledger)

    def _read(self, infos: list[TensorInfo]) -> Tensor:
        shape, dtype = (len(infos), *infos[0].shape), getattr(torch, DTYPES[infos[0].dtype][1])
        stored = torch.empty(shape, dtype=dtype, pin_memory=self.ledger.machine.is_gpu)
        self.ledger.read_cached(stored.nbytes)
        return stored.to(self.device, non_blocking=True)


@dataclass(frozen=True)
class _SameBatches(HiddenStates):
    """Identical batches, of which only the first is run. Its cost is counted for all."""

    ledger: Ledger = field(kw_only=True)

    def __iter__(self) -> Iterator[Batch]:
        with self.ledger.repeated(len(self.batches)):
            yield self.batches[0]

    def map(self, change: Callable[[Batch], Batch]) -> HiddenStates:
        changed = super().map(change)
        changed.batches[1:] = changed.batches[:1] * (len(self.batches) - 1)
        return changed

    def collect(self, of_batch: Callable[[int], T]) -> list[T]:
        return super().collect(of_batch) * len(self.batches)


@dataclass(frozen=True)
class FirstOfMany(Ranks):
    """Simulates rank 0, and assumes that the other ranks do the same work."""

    ledger: Ledger = field(kw_only=True)

    def sum_(self, tensor: Tensor) -> Tensor:
        self._send(2 * tensor.nbytes / self.count)  # A ring all-reduce sends each part twice.
        return tensor

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        self._send(rows.nbytes / self.count)
        return rows.new_empty(sum(received), *rows.shape[1:])

    def gather(self, value: T, to_first: bool = False) -> list[T]:
        (packer := Packer(io.BytesIO())).dump(value)
        # The pickles' sizes and the pickles are exchanged first, and the host reads each rank's.
        self.ledger.sync(2 * self.count)
        self._send(packer.size, collectives=2 + self.count * bool(packer.size))
        # Each rank's tensors on the host are copied one by one, to its GPU or from this one.
        if self.ledger.machine.is_gpu:
            with self.ledger.repeated(self.count):
                for _, tensor in packer.tensors:
                    if not tensor.is_meta:
                        self.ledger.copy(tensor.nbytes, is_pinned=True, blocks=True)
        return [value] * self.count

    def merge_on_first(self, values: Mapping[str, T]) -> dict[str, T]:
        """Rank 0 sends nothing, but receives as much as it has from each of the others."""
        return dict(self.gather(values)[0])

    def join(self, own: list[Tensor], axis: int, size: int) -> Tensor:
        self.gather(own)
        return own[0].new_empty(*own[0].shape[:axis], size, *own[0].shape[axis + 1 :])

    def _send(self, size: float, collectives: int = 1) -> None:
        """Count sending `size` bytes to each other rank, which is also an all-to-all's cost."""
        machine = self.ledger.machine
        self.ledger.issue(collectives * CUSTOM_OPERATOR_CALLS)
        seconds = collectives * machine.launch_seconds + (self.count - 1) * size / machine.links
        self.ledger.launch("links", seconds, count=collectives)


def assumed_wiring(layer: Layer, probe: Batch, with_links: bool) -> Wiring:
    """Guess a layer's wiring from its shapes alone, because tracing needs real values."""
    layer.with_few_experts().call(probe, recorder := Recorder())
    inputs, linears = (
        shared_inputs(layer, recorder),
        {linear.name: linear for linear in layer.linears},
    )
    alone = {group[0] for group in inputs if len(group) == 1}
    outputs = {fused[0].name: y.shape for fused, y in recorder.outputs.items()}
    writers = [name for name in outputs if name in alone and outputs[name] == probe.hidden.shape]
    # The modules that might absorb a smoothing scale, by expert and width.
    producers: dict[tuple[int | None, int], str] = {
        (None, layer.shape(name)[0]): name.removesuffix(".weight")
        for name in layer.views
        if name.endswith(".weight") and len(layer.shape(name)) == 1
    }
    producers = {
        (linear.expert, linear.rows): name for name, linear in linears.items() if name not in alone
    } | producers
    links = [
        Link(producer, group, leader.columns, leader.columns, None if producer in linears else 0.0)
        for group in (inputs if with_links else ())
        for leader in [linears[group[0]]]
        if (
            producer := producers.get((leader.expert, leader.columns))
            or producers.get((None, leader.columns))
        )
    ]
    reached = {name for group in inputs for name in group}
    repeated = sorted(linear.name for fused in recorder.repeated for linear in fused)
    unreached = [name for name in linears if name not in reached]
    # Experts can't correct the drift of several residual streams, such as DeepSeek-V4's.
    gain = float(probe.hidden.ndim == 3)
    experts = (expert_roles(recorder), gain, after_experts(recorder))
    return Wiring(inputs, writers, links, unreached, repeated, 1.0, *experts)
