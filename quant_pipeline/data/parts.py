"""Splits bundles among the calibration, search and held-out parts, keeping documents whole."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from quant_pipeline.data.packing import Bundle

if TYPE_CHECKING:
    from quant_pipeline.runtime.unscored import Span

T = TypeVar("T")
MAX_SCORING_SEQUENCES = 16


@dataclass(frozen=True)
class Part:
    sequences: list[np.ndarray]
    fingerprints: frozenset[bytes]
    # The bundles of those sequences that have images.
    illustrated: tuple[Bundle, ...] = ()
    # The spans of shared prefixes, which are not scored, keyed by the sequence's index.
    unscored: "dict[int, list[Span]]" = field(default_factory=dict)
    # The number of each sequence's bundle. Sequences with the same number share a document.
    bundles: tuple[int, ...] = ()


def part_sizes(samples: int) -> dict[str, int]:
    scoring = min(max(samples // 2, 2), MAX_SCORING_SEQUENCES)
    return {"calibration": samples, "held_out": scoring, "search": scoring}


def fill_parts(read: Callable[[int], Iterator[Bundle]], sizes: dict[str, int]) -> dict[str, Part]:
    """Fill parts of the given sizes as far as the data allows. The first part has priority.

    `read(depth)` restarts the data, with up to `depth` windows of each document. One window per
    document gives the most variety, so more are read only when documents run out.
    """
    total, depth = sum(sizes.values()), 1
    while True:
        bundles = list(islice(read(depth), total))
        parts = _split_bundles(bundles, sizes)
        full = all(len(parts[name].sequences) == size for name, size in sizes.items())
        if full or depth >= total or all(len(bundle.sequences) < depth for bundle in bundles):
            return parts
        depth = max(2 * depth, -(-total // len(bundles)))


def interleave(streams: Iterable[Iterator[T]]) -> Iterator[T]:
    """Yield from the streams round-robin. When a stream ends, the others continue."""
    waiting = list(streams)
    while waiting:
        stream = waiting.pop(0)
        for item in islice(stream, 1):
            waiting.append(stream)
            yield item


def _split_bundles(bundles: list[Bundle], sizes: dict[str, int]) -> dict[str, Part]:
    first, *others = sizes
    cut = _share_of_first(bundles, sizes[first], [sizes[name] for name in others])
    shares = {first: bundles[:cut]}
    shares |= {name: bundles[cut + turn :: len(others)] for turn, name in enumerate(others)}
    parts = {name: _take(shares[name], 0, size) for name, size in sizes.items()}
    if "search" in shares and not shares["search"]:
        # Only the held-out part needs separate documents. The search can use spare windows.
        parts["search"] = _take(shares[first], sizes[first], sizes["search"])
    return parts


def _share_of_first(bundles: list[Bundle], size: int, other_sizes: list[int]) -> int:
    """Return how many bundles the first part gets.

    It gets one for each sequence if that leaves at least one for each other part. Otherwise it gets
    a proportional share, or more if that is too few to fill it.
    """
    max_share = len(bundles) - len(other_sizes)
    if max_share >= size:
        return size
    fair = len(bundles) * size // (size + sum(other_sizes))
    for cut in range(max(fair, 1), max_share):
        if sum(len(bundle.sequences) for bundle in bundles[:cut]) >= size:
            return cut
    return max(max_share, 1)


def _take(bundles: list[Bundle], skip: int, count: int) -> Part:
    """Take `count` sequences after `skip`: every bundle's first window, then every second one."""
    windows = interleave(iter([(s, bundle) for s in bundle.sequences]) for bundle in bundles)
    taken = list(islice(windows, skip, skip + count))
    fingerprints = frozenset(f for _, bundle in taken for f in bundle.fingerprints)
    illustrated = tuple(bundle for _, bundle in taken if bundle.illustrated)
    spans = (bundle.unscored.get(sequence.tobytes()) for sequence, bundle in taken)
    unscored = {
        number: sequence_spans for number, sequence_spans in enumerate(spans) if sequence_spans
    }
    numbers = {id(bundle): number for number, bundle in enumerate(bundles)}
    origins = tuple(numbers[id(bundle)] for _, bundle in taken)
    return Part([sequence for sequence, _ in taken], fingerprints, illustrated, unscored, origins)
