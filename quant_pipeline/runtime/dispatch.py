"""Sort tokens by expert, and bring them to their experts a group of experts at a time.

A group's experts have similar numbers of tokens, so their rows are padded with zeros into one
[expert, row, channel] tensor, and multiplied by `bmm`. `torch._grouped_mm` needs no padding, but it
is a loop except in bfloat16 on Hopper and Blackwell, and it can't sum a Hessian in float32.

Each rank owns a share of the experts, and the other ranks send it their rows. Every rank must
therefore make the same calls here, even in a round in which its own group is empty.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quant_pipeline.devices.copies import to_device, to_host
from quant_pipeline.formats.repeats import similar_rounds
from quant_pipeline.runtime.memory import capacity
from quant_pipeline.runtime.ranks import Ranks, ranks

# The number of activations in one step, which on a GPU is in proportion to its memory.
STEP_ON_CPU, MAX_STEP_ON_GPU, BYTES_PER_ACTIVATION = 1 << 20, 1 << 28, 256
MIN_ROWS = 1024
# A group's padding is at most a share of its rows, plus a share of a step, which takes no longer
# than the launches of another group would.
MAX_PADDING, FREE_PADDING = 1 / 4, 1 / 32


class Dispatch:
    def __init__(self, chosen: Tensor, counts: np.ndarray, width: int) -> None:
        """Sort this rank's [token, slot] choices, of which each expert has `counts`.

        Choices beyond the last of those experts are ignored. `width` is that of a token.
        """
        self.ranks, self.device, self.top_k = ranks(), chosen.device, chosen.shape[1]
        self.order = chosen.flatten().argsort(stable=True)
        self.starts = counts.cumsum() - counts
        step = STEP_ON_CPU
        if not chosen.is_cpu:
            step = min(MAX_STEP_ON_GPU, capacity(self.device) // BYTES_PER_ACTIVATION)
        by_rank, steps = zip(*self.ranks.gather((counts, step)), strict=True)
        # [rank, expert]
        self.counts, self.step = np.stack(by_rank), min(steps)
        self.totals: list[int] = self.counts.sum(0).tolist()
        self.step_rows = max(MIN_ROWS, self.step // width)
        self.free_rows = FREE_PADDING * self.step / width

    def groups(self, size: int, *tables: dict[str, Any]) -> Iterable["Group"]:
        """Return this rank's experts, busiest first, in groups of at most `size`.

        `tables` are what the caller fills in for each group, by the names of its linear layers.
        """
        experts, count = range(len(self.totals)), self.ranks.count
        shares = (experts[Ranks(owner, count).share(len(experts))] for owner in range(count))
        rounds = zip_longest(*(self._similar(share, size) for share in shares))
        groups = (Group(self, [group or [] for group in by_owner]) for by_owner in rounds)
        return similar_rounds(groups, lambda one: (len(one.experts), any(one.tokens)), *tables)

    def _similar(self, experts: range, size: int) -> Iterator[list[int]]:
        group, rows = list[int](), 0
        for expert in sorted(experts, key=lambda expert: -self.totals[expert]):
            rows += self.totals[expert]
            padding = (len(group) + 1) * self.totals[group[0]] - rows if group else 0
            if len(group) == size or padding > MAX_PADDING * rows + self.free_rows:
                yield group
                group, rows = [], self.totals[expert]
            group.append(expert)
        if group:
            yield group


@dataclass(frozen=True)
class Group:
    """The experts that a rank has in hand in one round."""

    dispatch: Dispatch
    by_owner: list[list[int]]

    @property
    def experts(self) -> list[int]:
        return self.by_owner[self.dispatch.ranks.index]

    @property
    def tokens(self) -> list[int]:
        """Each expert's number of tokens on all ranks together."""
        return [self.dispatch.totals[expert] for expert in self.experts]

    @cached_property
    def indices(self) -> Tensor:
        return _indices(np.array(self.experts), self.dispatch.device)

    def steps(self, at_once: bool = False) -> Iterator["Rows"]:
        """Yield the group's rows in steps of a bounded size, each with a share of each expert's."""
        dispatch = self.dispatch
        padded = max(len(group) * dispatch.totals[group[0]] for group in self.by_owner if group)
        count = min(padded, 1) if at_once else -(-padded // dispatch.step_rows)
        for step in similar_rounds(range(count), lambda _: None):
            first, last = (dispatch.counts * place // count for place in (step, step + 1))
            yield Rows(self, first, last - first)


class Rows:
    """One step's rows. Tensors that are indexed by token may be on the host."""

    def __init__(self, group: Group, skipped: np.ndarray, lengths: np.ndarray) -> None:
        """Take `lengths` rows after the first `skipped`. Both are [sending rank, expert]."""
        dispatch = group.dispatch
        self.group, self.ranks, self.device = group, dispatch.ranks, dispatch.device
        rank, in_hand = self.ranks.index, [expert for part in group.by_owner for expert in part]
        starts, arriving = dispatch.starts + skipped[rank], lengths[:, group.experts]
        sorted_places = _ranges(starts[in_hand], lengths[rank, in_hand])
        self._choices = dispatch.order.index_select(0, _indices(sorted_places, self.device))
        self._tokens = self._choices // dispatch.top_k
        self._sent = [int(lengths[rank, part].sum()) for part in group.by_owner]
        self._received = arriving.sum(1).tolist()
        counts = arriving.sum(0)
        # Each expert's number of real rows, and the number that all are padded to.
        self.counts: list[int] = counts.tolist()
        self.length = max(self.counts, default=0)
        self.is_padded = min(self.counts, default=0) < self.length
        self._places = None
        if self.is_padded or (len(counts) > 1 and self.ranks.count > 1):
            members = np.tile(np.arange(len(counts)), len(arriving)).repeat(arriving.ravel())
            numbers = _ranges((arriving.cumsum(0) - arriving).ravel(), arriving.ravel())
            self._places = _indices(self._place(members, numbers), self.device)

    def of_tokens(self, values: Tensor) -> Tensor:
        """Gather [token, channel] values as [expert, row, channel]."""
        return self._fetched(values, self._tokens)

    def of_choices(self, values: Tensor) -> Tensor:
        """Gather [token, slot] values as [expert, row, 1]."""
        return self._fetched(values.view(-1, 1), self._choices)

    def add_to_tokens(self, totals: Tensor, rows: Tensor) -> None:
        """Add each real row of [expert, row, channel] to its token's total, in a fixed order."""
        rows, tokens = self._returned(rows), self._tokens
        if rows.is_cpu:
            totals.index_add_(0, tokens, rows)
        elif totals.device == rows.device:
            # CUDA sorts the indices for this, while `index_add_` would use atomic additions.
            totals.index_put_((tokens,), rows, accumulate=True)
        else:  # Add on the GPU all the same, so that the sums don't depend on the free memory.
            ordered = tokens.sort().values
            on_host, firsts = to_host(ordered), torch.searchsorted(ordered, tokens)
            sums = _selected(totals, on_host, self.device)
            sums.index_put_((firsts,), rows, accumulate=True)
            totals[on_host] = to_host(sums[torch.searchsorted(ordered, ordered)])

    def put_in_choices(self, values: Tensor, rows: Tensor) -> None:
        """Write each real row of [expert, row, 1] to its place in [token, slot]."""
        values.view(-1, 1)[self._choices] = self._returned(rows)

    def without_padding(self, x: Tensor) -> Tensor:
        """Return [expert, row, channel] values with zeros in the rows that are padding."""
        if not self.is_padded:
            return x
        assert self._places is not None
        is_padding = torch.ones(x.shape[:2].numel(), dtype=torch.bool, device=self.device)
        return x.masked_fill(is_padding.index_fill_(0, self._places, False).view(len(x), -1, 1), 0)

    def pick(self, x: Tensor, numbers: list[range]) -> tuple[Tensor, ...]:
        """Copy some of each expert's real rows out of [expert, row, channel]."""
        sizes = [*map(len, numbers)]
        places = self._place(np.arange(len(x)).repeat(sizes), np.concatenate(numbers))
        return x.flatten(0, 1).index_select(0, _indices(places, self.device)).split(sizes)

    def _place(self, members: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Spread the real rows evenly among the padding, so that each half has half of them."""
        return members * self.length + numbers * self.length // np.array(self.counts)[members]

    def _fetched(self, values: Tensor, indices: Tensor) -> Tensor:
        rows = self.ranks.exchange(
            _selected(values, indices, self.device), self._sent, self._received
        )
        shape = len(self.counts), self.length, rows.shape[1]
        if self._places is None:
            return rows.view(shape)
        padded = rows.new_zeros(shape[0] * shape[1], shape[2])
        return padded.index_put_((self._places,), rows).view(shape)

    def _returned(self, rows: Tensor) -> Tensor:
        rows = rows.flatten(0, 1)
        real = rows if self._places is None else rows.index_select(0, self._places)
        return self.ranks.exchange(real, self._received, self._sent)


def _selected(values: Tensor, indices: Tensor, device: torch.device) -> Tensor:
    """Copy some rows to the device. From the host, they are gathered into pinned memory."""
    if values.is_cpu == (device.type == "cpu"):
        return values.index_select(0, indices)
    rows = torch.empty(len(indices), values.shape[1], dtype=values.dtype, pin_memory=True)
    return to_device(torch.index_select(values, 0, to_host(indices), out=rows), device)


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate the ranges that have these starts and lengths."""
    return np.arange(lengths.sum()) + (starts - (lengths.cumsum() - lengths)).repeat(lengths)


def _indices(values: np.ndarray, device: torch.device) -> Tensor:
    return to_device(torch.from_numpy(values.astype(np.int64)), device)
