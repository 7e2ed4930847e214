"""The predicted KL divergence at every bit budget."""

from collections.abc import Mapping

import numpy as np

from quant_pipeline.search.space import Plan, Space

MAX_POINTS = 200


class Curve:
    """Predicts KL as groups are promoted to higher precision, in order of gain per bit.

    Sensitivity scores rank groups well but don't add up to an accurate KL, so they only determine a
    plan's `progress`, which is its share of the total gain. KL is then interpolated between the two
    measured ends of the curve.
    """

    def __init__(
        self, space: Space, gains: Mapping[str, float], uniform_kl: float, widest_kl: float
    ) -> None:
        self.space = space
        self.uniform_kl, self.drop = uniform_kl, max(uniform_kl - widest_kl, 0.0)
        useful = [group for group in space.groups if gains[group.name] > 0]
        total = sum(gains[group.name] for group in useful) or 1.0
        self.shares = {name: gain / total for name, gain in gains.items()}
        order = sorted(useful, key=lambda group: -gains[group.name] / group.cost)
        added = np.cumsum([0, *(group.cost for group in order)])
        self._bits = space.bits(space.uniform) + added / space.weights
        progress = np.cumsum([0, *(self.shares[group.name] for group in order)])
        self._kls = np.maximum(uniform_kl - self.drop * progress, 0)

    def progress(self, plan: Plan) -> float:
        return sum(
            self.shares[group.name]
            for group in self.space.groups
            if plan[group.members[0].name] != self.space.narrow
        )

    def kl(self, plan: Plan) -> float:
        return max(self.uniform_kl - self.drop * self.progress(plan), 1e-12)

    def bits_for(self, kl: float) -> float:
        return float(np.interp(-kl, -self._kls, self._bits))

    def points(self) -> list[dict[str, float]]:
        shown = np.unique(np.linspace(0, len(self._kls) - 1, MAX_POINTS).round().astype(int))
        return [{"bits": float(self._bits[i]), "kl": float(self._kls[i])} for i in shown]
