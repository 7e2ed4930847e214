import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quant_pipeline.search.knapsack import choose

ITEMS = st.lists(st.tuples(st.integers(-5, 1000), st.integers(1, 500)), max_size=9)


def total(values, taken):
    return sum(itertools.compress(values, taken))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(ITEMS, st.integers(0, 2500), st.sampled_from([1e-12, 1.0]), st.sampled_from([1, 10**7]))
def test_matches_exhaustive_search(items, capacity, gain_unit, cost_unit):
    gains = [gain * gain_unit for gain, _ in items]
    costs = [cost * cost_unit for _, cost in items]
    capacity *= cost_unit
    plans = itertools.product([False, True], repeat=len(items))
    best = max(total(gains, plan) for plan in plans if total(costs, plan) <= capacity)

    taken = choose(gains, costs, capacity)

    assert total(costs, taken) <= capacity
    assert total(gains, taken) == pytest.approx(best, rel=1e-9, abs=0)


def test_beats_the_greedy_choice():
    assert choose([7, 5, 5], [6, 5, 5], 10) == [False, True, True]


def test_one_bit_over_is_over():
    costs = [10**10, 10**10 + 1, 10**10 + 1]
    assert choose([1, 3, 2], costs, 2 * 10**10) == [False, True, False]


@pytest.mark.parametrize("sizes", [4, 30])
def test_ten_thousand_groups_come_within_one_item_of_the_fractional_bound(sizes):
    random = np.random.default_rng(0)
    costs = random.choice(random.integers(10**6, 10**9, sizes), 10_000)
    gains = costs * random.lognormal(-25, 1, 10_000)
    capacity = int(costs.sum() * 0.3)
    order = np.argsort(-gains / costs)
    bound = np.interp(capacity, costs[order].cumsum(), gains[order].cumsum())

    taken = choose(gains, costs, capacity)

    assert total(costs, taken) <= capacity
    assert bound - np.median(gains) <= total(gains, taken) <= bound * (1 + 1e-12)
