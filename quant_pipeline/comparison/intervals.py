"""Confidence intervals for a mean, and for the difference between two models on the same data.

The unit of evidence is a document or a task's item. The tokens of one document rise and fall
together, so an interval that counted tokens would be several times too narrow.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypedDict

import numpy as np
from scipy.special import stdtrit

ERROR_RATE = 0.05


class Difference(TypedDict):
    difference: float
    # None if there is only one unit.
    interval: list[float] | None
    # Whether the interval leaves out 0.
    distinguishable: bool


@dataclass(frozen=True)
class Sample:
    """One measure of one model, on independent units of data."""

    # Each unit's sum of the measure, and the number of tokens that the sum is over.
    totals: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of_documents(
        cls, totals: Sequence[float], tokens: Sequence[int], documents: Sequence[int]
    ) -> Self:
        """Pool the sequences that were cut from one document."""
        units = np.unique(documents, return_inverse=True)[1]
        return cls(np.bincount(units, totals), np.bincount(units, tokens))

    @classmethod
    def of_items(cls, scores: Sequence[float]) -> Self:
        return cls(np.array(scores, dtype=float), np.ones(len(scores)))

    @property
    def mean(self) -> float:
        return float(self.totals.sum() / self.sizes.sum())

    def interval(self, error_rate: float = ERROR_RATE, unseen: float = 0.0) -> list[float] | None:
        """Return Student's interval for the mean, with the variance of a ratio of two sums."""
        if (count := len(self.sizes)) < 2:
            return None
        residuals = (self.totals - self.mean * self.sizes) / self.sizes.mean()
        variance = residuals.var(ddof=1) / count + (unseen / count) ** 2
        half_width = float(stdtrit(count - 1, 1 - error_rate / 2)) * math.sqrt(variance)
        return [self.mean - half_width, self.mean + half_width]


def difference(first: Sample, second: Sample, models: int = 2, unseen: float = 0.0) -> Difference:
    """Estimate `first` minus `second`, pairing them unit by unit.

    The error rate is divided among all pairs of `models` (Bonferroni), so that a table of equally
    good models shows no winner however many it has. `unseen` is the gap on one imagined unit, which
    keeps a few items with scores of 0 or 1 from proving a difference.
    """
    gaps = Sample(first.totals - second.totals, first.sizes)
    interval = gaps.interval(ERROR_RATE / math.comb(models, 2), unseen)
    differs = interval is not None and not interval[0] <= 0 <= interval[1]
    return {"difference": gaps.mean, "interval": interval, "distinguishable": differs}
