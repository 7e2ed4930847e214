"""State that passes between layers besides the hidden states, such as shared keys or top-k indices.

A model passes such state in two ways: it feeds one layer's extra outputs to the next, or it gives
all layers one mapping to write to. Recorded arguments hold a `Carried` placeholder for both.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from quant_pipeline.runtime.memory import keep

# Maps each `Carried.key` to its value. Every tensor in it has a row for each sequence.
State = dict[str, Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Carried:
    # An index into a layer's outputs, or the name of the argument that is a shared mapping.
    key: str

    @property
    def is_result(self) -> bool:
        return self.key.isdigit()


@dataclass(frozen=True)
class Convention:
    """How a model and its layers pass hidden states. We hold them as [sequence, token, ...]."""

    # The length of the tuple that a layer returns, or None if it returns a bare tensor.
    results: int | None = None
    # Gemma 3n has several residual streams, along a first axis.
    streams_first: bool = False

    def theirs(self, hidden: Tensor) -> Tensor:
        """Convert hidden states from our axis order to the model's."""
        return hidden.movedim(2, 0) if self.streams_first else hidden

    def ours(self, hidden: Tensor) -> Tensor:
        """Convert hidden states from the model's axis order to ours."""
        return hidden.movedim(0, 2).contiguous() if self.streams_first else hidden

    def stand_in(self, hidden: Tensor) -> Any:
        """Return the output of a bypassed layer, with placeholders for its extra outputs."""
        if self.results is None:
            return hidden
        return hidden, *(Carried(str(position)) for position in range(1, self.results))


CONVENTIONS = [Convention(n, first) for first in (False, True) for n in (None, 1, 2, 3)]


def mark_shared(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Replace shared mappings with placeholders. They are the empty ones, as no layer has run."""
    shared = (name for name, value in kwargs.items() if isinstance(value, Mapping) and not value)
    return kwargs | {name: Carried(name) for name in shared}


def places(arguments: Arguments) -> list[Carried]:
    args, kwargs = arguments
    return [value for value in (*args, *kwargs.values()) if isinstance(value, Carried)]


def fill_in(arguments: Arguments, state: State, device: torch.device, wide: bool) -> Arguments:
    """Replace the placeholders in a layer's recorded arguments with their values from `state`.

    Mappings are copied, so that the layer can be run again. `wide` means that the layer has been
    cast to float32.
    """

    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(device, torch.float32 if wide and tensor.is_floating_point() else None)

    def value(place: Any) -> Any:
        if not isinstance(place, Carried):
            return moved(place) if wide and isinstance(place, Tensor) else place
        stored = state.get(place.key, None if place.is_result else {})
        return tree_map_only(Tensor, moved, stored)

    args, kwargs = arguments
    return tuple(map(value, args)), {name: value(argument) for name, argument in kwargs.items()}


def handed_on(output: Any, given: dict[str, Any], following: Arguments) -> State:
    """Collect the state that the next layer's arguments, `following`, refer to.

    It comes from this layer's `output` and from the keyword arguments that it was `given`.
    """
    state = {
        place.key: output[int(place.key)] if place.is_result else given.get(place.key, {})
        for place in places(following)
    }
    return tree_map_only(Tensor, lambda tensor: keep(tensor.detach()), state)
