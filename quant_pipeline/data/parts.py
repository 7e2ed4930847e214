"""Deals bundles out to the calibration, search and held-out parts, a whole document at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from quant_pipeline.data.packing import Bundle

if TYPE_CHECKING:
    from quant_pipeline.models.unscored import Span

T = TypeVar("T")
MAX_SCORING_SEQUENCES = 16


@dataclass(frozen=True)
class Part:
    sequences: list[np.ndarray]
    fingerprints: frozenset[bytes]
    # Those of its sequences that have images.
    illustrated: tuple[Bundle, ...] = ()
    # Where its sequences hold a shared prefix, by the number of the sequence.
    unscored: "dict[int, list[Span]]" = field(default_factory=dict)


def part_sizes(samples: int) -> dict[str, int]:
    scoring = min(max(samples // 2, 2), MAX_SCORING_SEQUENCES)
    return {"calibration": samples, "held_out": scoring, "search": scoring}


def fill_parts(read: Callable[[int], Iterator[Bundle]], sizes: dict[str, int]) -> dict[str, Part]:
    """Fill parts of the given sizes, as far as the text goes. The first part comes first.

    `read(depth)` starts the text over, with up to `depth` windows of each document. One window a
    document is the most varied choice, so deeper ones are read only when documents run out.
    """
    wanted, depth = sum(sizes.values()), 1
    while True:
        bundles = list(islice(read(depth), wanted))
        parts = _deal(bundles, sizes)
        full = all(len(parts[name].sequences) == size for name, size in sizes.items())
        if full or depth >= wanted or all(len(bundle.sequences) < depth for bundle in bundles):
            return parts
        depth = max(2 * depth, -(-wanted // len(bundles)))


def interleave(streams: Iterable[Iterator[T]]) -> Iterator[T]:
    """One from each in turn. When a stream ends, the others make up for it."""
    waiting = list(streams)
    while waiting:
        stream = waiting.pop(0)
        for item in islice(stream, 1):
            waiting.append(stream)
            yield item


def _deal(bundles: list[Bundle], sizes: dict[str, int]) -> dict[str, Part]:
    first, *others = sizes
    cut = _share_of_first(bundles, sizes[first], [sizes[name] for name in others])
    shares = {first: bundles[:cut]}
    shares |= {name: bundles[cut + turn :: len(others)] for turn, name in enumerate(others)}
    parts = {name: _take(shares[name], 0, size) for name, size in sizes.items()}
    if "search" in shares and not shares["search"]:
        # Only the held-out part must have documents of its own. Unused windows do for the search.
        parts["search"] = _take(shares[first], sizes[first], sizes["search"])
    return parts


def _share_of_first(bundles: list[Bundle], size: int, other_sizes: list[int]) -> int:
    """A document for each sequence if that leaves one for each other part; else a fair share."""
    most = len(bundles) - len(other_sizes)
    if most >= size:
        return size
    fair = len(bundles) * size // (size + sum(other_sizes))
    for cut in range(max(fair, 1), most):
        if sum(len(bundle.sequences) for bundle in bundles[:cut]) >= size:
            return cut
    return max(most, 1)


def _take(bundles: list[Bundle], skip: int, count: int) -> Part:
    """Every document's first window, then every second one, and so on."""
    windows = interleave(iter([(s, bundle) for s in bundle.sequences]) for bundle in bundles)
    taken = list(islice(windows, skip, skip + count))
    fingerprints = frozenset(f for _, bundle in taken for f in bundle.fingerprints)
    illustrated = tuple(bundle for _, bundle in taken if bundle.illustrated)
    spans = (bundle.unscored.get(sequence.tobytes()) for sequence, bundle in taken)
    unscored = {number: own for number, own in enumerate(spans) if own}
    return Part([sequence for sequence, _ in taken], fingerprints, illustrated, unscored)
