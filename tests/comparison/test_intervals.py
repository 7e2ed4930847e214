"""The intervals' error rates, on seeded draws in which the truth is known."""

from itertools import combinations

import numpy as np
import pytest
import scipy.stats

from quant_pipeline.comparison.intervals import Sample, difference
from quant_pipeline.comparison.rows import Measured, _differences

DRAWS, TOKENS = 200, 64


def draw(rng, models, documents, windows=1):
    """Each token's KL, as [model, window, token]. Documents differ, and suit some models more."""
    difficulty = rng.lognormal(0, 0.5, (1, documents, 1))
    luck = rng.lognormal(0, 0.3, (models, documents, 1))
    by_window = (difficulty * luck).repeat(windows, 1)
    return by_window * rng.lognormal(-3, 1.2, (models, documents * windows, TOKENS))


def by_document(kl, windows=1):
    return Sample.of_documents(kl.sum(1), [TOKENS] * len(kl), np.arange(len(kl)) // windows)


def by_window(kl, windows):
    return by_document(kl)


def by_token(kl, windows):
    return Sample.of_items(kl.ravel())


def share_called_different(documents, windows=1, models=2, pool=by_document, worse_by=1.0):
    called = 0
    for seed in range(DRAWS):
        kl = draw(np.random.default_rng(seed), models, documents, windows)
        kl[0] *= worse_by
        pairs = combinations([pool(one, windows) for one in kl], 2)
        called += any(difference(*pair, models)["distinguishable"] for pair in pairs)
    return called / DRAWS


@pytest.mark.parametrize(
    ("documents", "windows", "models"), [(3, 1, 2), (16, 1, 2), (64, 1, 2), (4, 16, 2), (16, 1, 6)]
)
def test_equally_good_checkpoints_are_seldom_called_different(documents, windows, models):
    assert share_called_different(documents, windows, models) <= 0.08


@pytest.mark.parametrize("pool", [by_window, by_token])
def test_counting_windows_or_tokens_would_call_them_different(pool):
    assert share_called_different(4, 16, pool=pool) > 0.3


def test_a_real_difference_is_found():
    assert share_called_different(64, worse_by=1.3) > 0.9


def test_units_of_one_size_give_the_paired_t_interval():
    first, second = np.random.default_rng(0).random((2, 12))
    found = difference(Sample.of_items(first), Sample.of_items(second))
    expected = scipy.stats.ttest_rel(first, second).confidence_interval()
    assert found["interval"] == pytest.approx([*expected])


def test_a_few_items_that_differ_prove_nothing():
    def differs(items):
        first, second = (Sample.of_items([1] * right + [0] * (100 - right)) for right in items)
        return difference(first, second, unseen=1.0)["distinguishable"]

    assert not differs((54, 50)) and differs((60, 50))


def test_one_unit_gives_no_interval():
    found = difference(Sample.of_items([1.0]), Sample.of_items([0.0]))
    assert found == {"difference": 1.0, "interval": None, "distinguishable": False}


@pytest.mark.parametrize("score", [0.0, 0.25])
def test_a_few_low_scores_leave_room_for_one_right_answer(score):
    one, other = (Measured(None, None, [], items={"task": [score] * 6}) for _ in range(2))
    half_width = scipy.stats.t.ppf(0.975, 5) / 6
    interval = _differences(one, other, 2, [])["tasks"]["task"]["interval"]
    assert interval == pytest.approx([-half_width, half_width])
