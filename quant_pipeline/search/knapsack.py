"""Choose the groups to promote to higher precision, by solving a 0/1 knapsack problem exactly."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp


def choose(gains: Sequence[float], costs: Sequence[int], capacity: int) -> list[bool]:
    """Select the items with the most total gain within `capacity`. Costs must be positive."""
    gain, cost = np.array(gains, dtype=np.float64), np.array(costs, dtype=np.int64)
    order = np.argsort(-gain / cost, kind="stable")
    order = order[(gain[order] > 0) & (cost[order] <= capacity)]
    taken = np.zeros(len(gain), dtype=bool)
    taken[order] = _choose_in_order(gain[order], cost[order], capacity)
    return taken.tolist()


def choose_within_all(
    gains: Sequence[float], costs: Sequence[Sequence[int]], capacities: Sequence[int]
) -> list[bool]:
    """Select the items with the most total gain within several capacities, each with its costs."""
    gain, cost = np.array(gains, dtype=np.float64), np.array(costs, dtype=np.int64)
    for own_costs, capacity in zip(costs, capacities, strict=True):
        taken = np.array(choose(gains, own_costs, capacity))
        if (cost @ taken <= capacities).all():
            return [*map(bool, taken)]
    order = np.argsort(-gain, kind="stable")[: int((gain > 0).sum())]
    taken[:] = False
    taken[order] = _solve(gain[order], cost[:, order], np.array(capacities))
    return [*map(bool, taken)]


def _choose_in_order(gain: np.ndarray, cost: np.ndarray, capacity: int) -> np.ndarray:
    """Solve for items that are sorted by descending gain per bit, and that each fit alone."""
    taken = np.cumsum(cost) <= capacity
    if taken.all():
        return taken
    in_doubt = _in_doubt(gain, cost, taken, capacity)
    if in_doubt.any():
        room = capacity - int(cost[taken & ~in_doubt].sum())
        taken[in_doubt] = _solve(gain[in_doubt], cost[None, in_doubt], np.array([room]))
    return taken


def _in_doubt(gain: np.ndarray, cost: np.ndarray, greedy: np.ndarray, capacity: int) -> np.ndarray:
    """Mark the few items on which the optimal solution may differ from the greedy one.

    Price bits at the gain per bit of the first item that doesn't fit. A solution then falls short
    of the fractional optimum by at least the surplus of every item on which it differs from the
    greedy one (Dembo and Hammer, 1980). The optimum falls no further short than any known solution.
    """
    first_rejected = int(greedy.sum())
    price = gain[first_rejected] / cost[first_rejected]
    spare = capacity - int(cost[greedy].sum())
    shortfall = price * spare
    for item in range(first_rejected, len(cost)):
        if cost[item] <= spare:
            spare -= cost[item]
            shortfall -= gain[item]
    surplus = np.abs(gain - price * cost)
    forfeit = np.zeros(len(cost))
    # Among items of equal cost, changing one implies changing all those with a smaller surplus.
    for size in np.unique(cost):
        for side in (greedy, ~greedy):
            alike = np.flatnonzero(side & (cost == size))
            alike = alike[np.argsort(surplus[alike], kind="stable")]
            forfeit[alike] = np.cumsum(surplus[alike])
    return forfeit <= shortfall + 1e-9 * gain.max()


def _solve(gain: np.ndarray, cost: np.ndarray, capacity: np.ndarray) -> np.ndarray:
    """Solve a MILP over how many items of each size to take, and take the best of each size.

    A model has few sizes and many layers, and branching on single items would try them all.
    `cost` has a row for each capacity, and items of one size come in order of descending gain.
    """
    sizes, size_of = np.unique(cost, axis=1, return_inverse=True)
    items, kinds = len(gain), sizes.shape[1]
    members = sparse.coo_array((np.ones(items), (size_of, np.arange(items))))
    counts_match = sparse.hstack([members, -sparse.eye_array(kinds)])
    no_items, no_sizes = np.zeros(items), np.zeros(kinds)
    # HiGHS's tolerances are absolute, so rescale gains and costs to a moderate magnitude.
    unit = cost.max(1) / 1e3
    spending = np.hstack([np.zeros(cost.shape), sizes / unit[:, None]])
    limit = capacity
    while True:
        solution = milp(
            np.r_[-gain * (1e6 / gain.max()), no_sizes],
            constraints=[
                LinearConstraint(counts_match, 0, 0),
                LinearConstraint(spending, ub=limit / unit),
            ],
            integrality=np.r_[no_items, no_sizes + 1],
            bounds=Bounds(0, np.r_[no_items + 1, np.bincount(size_of)]),
            options={"mip_rel_gap": 0, "presolve": False},
        )
        counts = solution.x[items:].round().astype(np.int64)
        excess = sizes @ counts - capacity
        if (excess <= 0).all():
            break
        # The excess is within the solver's tolerance, so tighten the limit and solve again.
        tighter = np.maximum(0, capacity - 4 * (capacity - limit + excess))
        limit = np.where(excess > 0, tighter, limit)
    taken = np.zeros(items, dtype=bool)
    for size, count in enumerate(counts):
        taken[np.flatnonzero(size_of == size)[:count]] = True
    return taken
