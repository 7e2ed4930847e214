"""--active-bits: a budget on the weights that decoding one token reads."""

import itertools
import math
import random

import numpy as np
import pytest

from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.errors import Refusal
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.planning.bits import refuse_budget_out_of_range
from quant_pipeline.schema.request import parse_options
from quant_pipeline.search.knapsack import choose_within_all
from quant_pipeline.search.space import Space


@pytest.fixture(scope="module")
def space(case):
    tiny = case(architecture="qwen3_moe")
    return Space(take_inventory(tiny.source), tiny.spec)


def test_an_expert_counts_by_its_share_of_the_tokens(case, space):
    config = read_config(case(architecture="qwen3_moe").source)
    count = config.get("num_experts") or config["num_local_experts"]
    experts = [group for group in space.groups if group.members[0].expert is not None]
    routed = config["num_experts_per_tok"] / count * sum(group.weights for group in experts)
    others = sum(group.weights for group in space.groups if group not in experts)
    plan = space.widening({group.name for group in experts})
    expected = (8 * routed + 4.5 * others) / (routed + others)
    assert space.bits(plan, active=True) == pytest.approx(expected, abs=0.01)
    assert space.bits(plan) > expected + 0.1


def test_two_capacities_are_met_with_the_most_gain():
    chance = random.Random(0)
    subsets = np.array([*itertools.product((0, 1), repeat=9)])
    for _ in range(60):
        gains = [chance.uniform(-0.2, 1) for _ in range(9)]
        sizes = [chance.choice([(40, 5), (8, 8), (3, 3), (20, 11)]) for _ in gains]
        costs, rooms = np.array(sizes).T, [chance.randrange(100), chance.randrange(40)]
        taken = np.array(choose_within_all(gains, costs.tolist(), rooms))
        best = (subsets[(subsets @ costs.T <= rooms).all(1)] @ gains).max()
        assert (costs @ taken <= rooms).all() and taken @ gains == pytest.approx(best)


def test_it_gains_at_least_what_bits_does_at_the_same_active_bits(space):
    chance, wins = random.Random(0), 0
    for _ in range(30):
        gains = {group.name: chance.random() * group.weights for group in space.groups}

        def gain(plan, gains=gains):
            return sum(gains[g.name] for g in space.groups if plan[g.members[0].name] == "fp8")

        by_size = space.best_within(chance.uniform(5, 7), gains)
        budget = space.bits(by_size, active=True) + 0.01
        by_reads = space.best_within(math.inf, gains, budget)
        assert space.bits(by_reads, active=True) <= budget and gain(by_reads) >= gain(by_size)
        wins += gain(by_reads) > gain(by_size)
    assert wins


def test_a_search_meets_both_budgets(case, space):
    outcome, codes = case(architecture="qwen3_moe").search(bits=6.5, active_bits=6)
    assert outcome.passed and 5 < space.bits(codes.plan, active=True) <= 6
    assert space.bits(codes.plan) <= 6.5


def test_an_impossible_budget_is_refused(space):
    with pytest.raises(Refusal, match=r"--active-bits 4 is impossible.*minimum of 4\.5"):
        refuse_budget_out_of_range(space.inventory, space.spec, 4, active=True)
    with pytest.raises(Refusal, match="--active-bits and --max-kl"):
        parse_options({"active_bits": 6, "max_kl": 0.1})
