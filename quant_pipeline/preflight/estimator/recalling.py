"""Count a function's or a loop's cost once, and reuse it for its repetitions."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from quant_pipeline.checkpoint.names import expert_number
from quant_pipeline.preflight.estimator.ledger import Cost, Ledger
from quant_pipeline.preflight.estimator.values import forget, untouched


class Recall:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        # For each call signature: its cost, with peak memory relative to the start of the call, and
        # the shapes of its result.
        self.known: dict[object, tuple[Cost, Any]] = {}

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        key, ledger = (function, _outline(args), _outline(tuple(kwargs.items()))), self.ledger
        if key not in self.known:
            held = ledger.held
            with ledger.apart() as cost:
                outline = _outline(function(*args, **kwargs))
            self.known[key] = replace(cost, peak_bytes=cost.peak_bytes - held), outline
        cost, outline = self.known[key]
        ledger.incur(cost)
        return _filled(ledger, outline)

    def spill(self, size: int) -> Tensor:
        """Stand in for a memory-mapped file, which takes none of the simulated memory."""
        with _disable_current_modes():
            tensor = untouched(size, torch.uint8)
        self.ledger.allocated(tensor, is_hollow=True, is_on_disk=True)
        # It is written and read at least once. Further passes over it are not counted.
        self.ledger.spend("disk", 2 * size / self.ledger.machine.disk)
        return tensor

    def sample(
        self,
        rounds: Iterable[Any],
        kind: Callable[[Any], Hashable],
        tables: Sequence[dict[str, Any]],
    ) -> Iterator[Any]:
        """Yield the first round of each kind, and then a middle one that counts for the rest."""
        by_kind = defaultdict(list)
        for one in rounds:
            by_kind[kind(one)].append(one)
        for first, *rest in by_kind.values():
            with self.ledger.watching() as allocated:
                yield first
            if not rest:
                continue
            with self.ledger.multiplied(len(rest), allocated):
                yield rest.pop(len(rest) // 2)
            for table in tables:
                _copy_entries(table, first.experts, [one.experts for one in rest])


def _copy_entries(table: dict[str, Any], experts: list[int], others: list[list[int]]) -> None:
    """Give each expert in `others` the entries of the one at the same place in `experts`."""
    for name, value in list(table.items()):
        if (expert := expert_number(name)) is not None and expert in experts:
            before, _, after = name.rpartition(f".{expert}.")
            place = experts.index(expert)
            table.update((f"{before}.{group[place]}.{after}", value) for group in others)


class _Shape(tuple[Any, ...]):
    """A tensor's size, strides, dtype and device."""


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Shape((value.shape, value.stride(), value.dtype, value.device))
    if is_dataclass(value):
        return _outline(tuple(vars(value).values()))
    return tuple(map(_outline, value)) if isinstance(value, tuple) else value


def _filled(ledger: Ledger, outline: Any) -> Any:
    if isinstance(outline, _Shape):
        size, strides, dtype, device = outline
        forget(ledger, tensor := torch.empty_strided(size, strides, dtype=dtype, device=device))
        return tensor
    if isinstance(outline, tuple):
        return tuple(_filled(ledger, item) for item in outline)
    return outline
