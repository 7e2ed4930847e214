"""The ratio of two models' means over the same items, and whether it is shown to meet a limit."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

# Two-sided 95% of a normal distribution.
STANDARD_ERRORS = 1.96

Decision = Literal["met", "missed", "undecided"]


@dataclass(frozen=True)
class Ratio:
    value: float
    items: int
    # Of one item's `quantized - value * original`, in the original's mean squared.
    variance: float
    # The square of one item that differs wholly. Agresti and Min (2005) add it to a paired
    # interval, so that a few items that happen to agree prove nothing.
    unseen: float

    @classmethod
    def of(
        cls, original: Sequence[float], quantized: Sequence[float], identical: bool
    ) -> Self | None:
        """None if the original's mean is 0. `identical`: every raw response was the same."""
        if not (mean := statistics.fmean(original)) > 0:
            return None
        value = statistics.fmean(quantized) / mean
        gaps = [
            (ours - value * theirs) / mean for theirs, ours in zip(original, quantized, strict=True)
        ]
        usual = statistics.fmean(one for one in original if one) / mean
        return cls(value, len(gaps), statistics.pvariance(gaps), 0.0 if identical else usual**2)

    @property
    def interval(self) -> list[float]:
        reach = STANDARD_ERRORS * math.sqrt(
            self.variance / self.items + self.unseen / self.items**2
        )
        return [max(0.0, self.value - reach), self.value + reach]

    def at_least(self, limit: float) -> Decision:
        low, high = self.interval
        return "met" if low >= limit else "missed" if high < limit else "undecided"

    def at_most(self, limit: float) -> Decision:
        low, high = self.interval
        return "met" if high <= limit else "missed" if low > limit else "undecided"

    def items_to_decide(self, limit: float) -> int | None:
        """If the ratio and the spread stay as they are. None if the ratio is the limit."""
        if math.isclose(self.value, limit):
            return None
        precision = (STANDARD_ERRORS / (self.value - limit)) ** 2
        linear = precision * self.variance
        return math.ceil((linear + math.sqrt(linear**2 + 4 * precision * self.unseen)) / 2)
