"""Which schemes a checkpoint uses in its dense layers, its experts and its output head.

Engines load each of the three with different code, so their support differs.
"""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, replace

from quant_pipeline.checkpoint.names import experts_name, routed_beside
from quant_pipeline.formats import Format
from quant_pipeline.formats.scheme import Quantizer, Scheme


@dataclass(frozen=True)
class Mix:
    # The schemes of the decoder's linear layers, other than the routed experts.
    dense: Set[Scheme] = frozenset()
    # The schemes of the routed experts. None means that some experts are unquantized.
    experts: Set[Scheme | None] = frozenset()
    head: Scheme | None = None
    # Which of "dense" and "experts" have layers that the search may move to higher precision.
    searched: Set[str] = frozenset()
    # The schemes of the routed and of the shared experts, for each layer in which they differ.
    unlike_experts: Set[tuple[Scheme | None, Scheme | None]] = frozenset()
    # Whether the MTP layer is quantized. Its schemes are then among `dense` and `experts`.
    quantizes_mtp: bool = False

    @property
    def schemes(self) -> set[Scheme]:
        return {scheme for scheme in (*self.dense, *self.experts, self.head) if scheme}

    def is_mixed(self) -> bool:
        """Whether there is more than one scheme. Unquantized layers don't make a mix."""
        schemes = self.schemes
        return any(not first.is_like(second) for first in schemes for second in schemes)

    def mapped(self, change: Callable[[Scheme], Scheme]) -> "Mix":
        experts = {scheme and change(scheme) for scheme in self.experts}
        unlike = {(a and change(a), b and change(b)) for a, b in self.unlike_experts}
        head = self.head and change(self.head)
        return Mix(
            {*map(change, self.dense)}, experts, head, frozenset(), unlike, self.quantizes_mtp
        )

    def widened(self, format: Format) -> "Mix":
        """Return the mix with `format` added wherever the mixed-precision search may assign it."""
        dense = self.dense | {format} if "dense" in self.searched else self.dense
        experts = self.experts | {format} if "experts" in self.searched else self.experts
        return replace(self, dense=dense, experts=experts)


def unlike_experts(
    schemes: Mapping[str, Scheme | None],
) -> set[tuple[Scheme | None, Scheme | None]]:
    """Pair the schemes of routed and shared experts that differ, given every linear layer's."""
    routed = {experts_name(name): scheme for name, scheme in schemes.items()}
    shared = ((routed_beside(name), scheme) for name, scheme in schemes.items())
    pairs = {(routed[name], scheme) for name, scheme in shared if name and name in routed}
    return {(a, b) for a, b in pairs if not (a.is_like(b) if a and b else a is b)}


def weights_of(schemes: Iterable[Scheme | None]) -> set[Quantizer]:
    return {scheme.weights.kind for scheme in schemes if scheme}
