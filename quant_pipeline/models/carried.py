"""What a layer hands on beside its hidden states, such as shared keys or an indexer's choices.

A model does that in two ways: it passes one layer's further results to the next, or it gives all
of its layers one mapping to write in. Recorded arguments hold a `Carried` in both places.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from quant_pipeline.models.memory import keep

# By a `Carried`'s key. Every tensor in it has a row for each sequence.
State = dict[str, Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Carried:
    # A position among a layer's results, or the name of the argument that is a shared mapping.
    key: str

    @property
    def is_result(self) -> bool:
        return self.key.isdigit()


@dataclass(frozen=True)
class Convention:
    """How a model and its layers pass hidden states. We hold them as [sequence, token, ...]."""

    # A layer returns a tuple of so many things, or else a bare tensor.
    results: int | None = None
    # Gemma 3n has several residual streams, along a first axis.
    streams_first: bool = False

    def theirs(self, hidden: Tensor) -> Tensor:
        return hidden.movedim(2, 0) if self.streams_first else hidden

    def ours(self, hidden: Tensor) -> Tensor:
        return hidden.movedim(0, 2).contiguous() if self.streams_first else hidden

    def stand_in(self, hidden: Tensor) -> Any:
        """What a bypassed layer returns."""
        if self.results is None:
            return hidden
        return hidden, *(Carried(str(position)) for position in range(1, self.results))


CONVENTIONS = [Convention(n, first) for first in (False, True) for n in (None, 1, 2, 3)]


def mark_shared(kwargs: dict[str, Any]) -> dict[str, Any]:
    """No layer has run, so a shared mapping is still empty."""
    shared = (name for name, value in kwargs.items() if isinstance(value, Mapping) and not value)
    return kwargs | {name: Carried(name) for name in shared}


def places(arguments: Arguments) -> list[Carried]:
    args, kwargs = arguments
    return [one for one in (*args, *kwargs.values()) if isinstance(one, Carried)]


def fill_in(arguments: Arguments, state: State, device: torch.device, wide: bool) -> Arguments:
    """A layer's real arguments. It gets mappings of its own, so that it can be run again.

    `wide` is for a layer that has been cast to float32.
    """

    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(device, torch.float32 if wide and tensor.is_floating_point() else None)

    def value(place: Any) -> Any:
        if not isinstance(place, Carried):
            return moved(place) if wide and isinstance(place, Tensor) else place
        stored = state.get(place.key, None if place.is_result else {})
        return tree_map_only(Tensor, moved, stored)

    args, kwargs = arguments
    return tuple(map(value, args)), {name: value(one) for name, one in kwargs.items()}


def handed_on(output: Any, given: dict[str, Any], following: Arguments) -> State:
    """Of a layer's `output` and the arguments it was `given`, what the `following` ones name."""
    state = {
        one.key: output[int(one.key)] if one.is_result else given.get(one.key, {})
        for one in places(following)
    }
    return tree_map_only(Tensor, lambda tensor: keep(tensor.detach()), state)
