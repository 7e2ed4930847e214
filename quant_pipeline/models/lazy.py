"""Tensors that are computed when they are asked for, so that only one exists at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from torch import Tensor


class LazyTensors(Mapping[str, Tensor]):
    """A large layer's matrices in float32 would take twice the layer's own memory."""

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

    def without(self, names: Iterable[str]) -> "LazyTensors":
        gone = set(names)
        return LazyTensors({name: one for name, one in self._makers.items() if name not in gone})


def merged(*mappings: Mapping[str, Tensor]) -> LazyTensors:
    """Like `|`, without computing any."""
    return LazyTensors({name: partial(one.__getitem__, name) for one in mappings for name in one})
