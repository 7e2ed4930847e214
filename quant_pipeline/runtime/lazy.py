"""Tensors that are computed when they are asked for, so that only one exists at a time."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Stackable:
    """Makes a tensor that can also be made in one stack with others of its kind."""

    make: Callable[[Any], Tensor]
    make_stack: Callable[[list[Any]], Tensor]
    # The argument of `make`, and this tensor's entry in the argument of `make_stack`.
    item: Any
    kind: Hashable

    def __call__(self) -> Tensor:
        return self.make(self.item)


class LazyTensors(Mapping[str, Tensor]):
    """Computes each tensor on access, as a whole layer in float32 would take twice its memory."""

    def __init__(self, makers: Mapping[str, Callable[[], Tensor]]) -> None:
        self._makers = makers

    def __getitem__(self, name: str) -> Tensor:
        return self._makers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)

    def stack(self, names: Sequence[str]) -> Tensor | None:
        """Make several tensors as one stack, or return None if they have to be made one by one."""
        makers = [maker for name in names if isinstance(maker := self._makers.get(name), Stackable)]
        kinds = {(maker.make_stack, maker.kind) for maker in makers}
        if len(names) < 2 or len(makers) < len(names) or len(kinds) > 1:
            return None
        return makers[0].make_stack([maker.item for maker in makers])

    def without(self, names: Iterable[str]) -> "LazyTensors":
        removed = set(names)
        return LazyTensors(
            {name: maker for name, maker in self._makers.items() if name not in removed}
        )


def merged(*mappings: Mapping[str, Tensor]) -> LazyTensors:
    """Merge mappings as `|` does, without computing any tensor."""
    makers: dict[str, Callable[[], Tensor]] = {}
    for mapping in mappings:
        if isinstance(mapping, LazyTensors):
            makers |= mapping._makers
        else:
            makers |= {name: partial(mapping.__getitem__, name) for name in mapping}
    return LazyTensors(makers)
