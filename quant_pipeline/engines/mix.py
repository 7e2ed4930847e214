"""Where a checkpoint holds which schemes. Engines have other code for each of these places."""

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, replace

from quant_pipeline.formats import Format
from quant_pipeline.formats.scheme import Quantizer, Scheme


@dataclass(frozen=True)
class Mix:
    # The decoder's linears, apart from its routed experts.
    dense: Set[Scheme] = frozenset()
    # None stands for experts that stay unquantized.
    experts: Set[Scheme | None] = frozenset()
    head: Scheme | None = None
    # Which of "dense" and "experts" have layers that a budget may widen.
    searched: Set[str] = frozenset()

    @property
    def schemes(self) -> set[Scheme]:
        return {scheme for scheme in (*self.dense, *self.experts, self.head) if scheme}

    def mapped(self, change: Callable[[Scheme], Scheme]) -> "Mix":
        experts = {scheme and change(scheme) for scheme in self.experts}
        return Mix({*map(change, self.dense)}, experts, self.head and change(self.head))

    def widened(self, format: Format) -> "Mix":
        """With a format that the search may give to any layer that isn't pinned."""
        dense = self.dense | {format} if "dense" in self.searched else self.dense
        experts = self.experts | {format} if "experts" in self.searched else self.experts
        return replace(self, dense=dense, experts=experts)


def weights_of(schemes: Iterable[Scheme | None]) -> set[Quantizer]:
    return {scheme.weights.kind for scheme in schemes if scheme}
