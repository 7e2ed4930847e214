"""Tensors that are computed when they are asked for, so that only one exists at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from torch import Tensor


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
