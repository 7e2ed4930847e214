"""Estimate the ratio of two models' mean scores on the same items, and test it against a limit."""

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
    # The variance of one item's `quantized - value * original`, divided by the original's mean
    # squared.
    variance: float
    # The squared gap of one imagined item on which the models disagree completely. Agresti and Min
    # (2005) add this to a paired interval, so that a few items that happen to agree prove nothing.
    unseen: float

    @classmethod
    def of(
        cls, original: Sequence[float], quantized: Sequence[float], identical: bool
    ) -> Self | None:
        """Return the ratio of the means, or None if the original's mean is 0.

        `identical` says that every raw response was the same, in which case no disagreement is
        imagined.
        """
        if not (mean := statistics.fmean(original)) > 0:
            return None
        value = statistics.fmean(quantized) / mean
        gaps = [
            (x_quant - value * x_ref) / mean
            for x_ref, x_quant in zip(original, quantized, strict=True)
        ]
        typical_score = statistics.fmean(score for score in original if score) / mean
        return cls(
            value, len(gaps), statistics.pvariance(gaps), 0.0 if identical else typical_score**2
        )

    @property
    def interval(self) -> list[float]:
        half_width = STANDARD_ERRORS * math.sqrt(
            self.variance / self.items + self.unseen / self.items**2
        )
        return [max(0.0, self.value - half_width), self.value + half_width]

    def at_least(self, limit: float) -> Decision:
        low, high = self.interval
        return "met" if low >= limit else "missed" if high < limit else "undecided"

    def at_most(self, limit: float) -> Decision:
        low, high = self.interval
        return "met" if high <= limit else "missed" if low > limit else "undecided"

    def items_to_decide(self, limit: float) -> int | None:
        """Estimate how many items would decide the limit, or return None if the ratio equals it.

        The estimate assumes that the ratio and the variance stay as they are.
        """
        if math.isclose(self.value, limit):
            return None
        precision = (STANDARD_ERRORS / (self.value - limit)) ** 2
        linear = precision * self.variance
        return math.ceil((linear + math.sqrt(linear**2 + 4 * precision * self.unseen)) / 2)
