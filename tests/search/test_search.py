import json
import math
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quant_pipeline.formats import SOURCE
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.runtime.reference import Reference
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema.steps import SEARCH
from quant_pipeline.search.checks import check_groups
from quant_pipeline.search.curve import Curve
from quant_pipeline.search.fisher import Sensitivity
from quant_pipeline.search.measurements import measure
from quant_pipeline.search.scores import group_gains
from quant_pipeline.search.search import search
from quant_pipeline.search.space import Space


def measured(outcome):
    return {point["label"]: point["kl"] for point in outcome.facts["curve"]["measured"]}


def test_without_a_budget_the_plan_is_uniform(case):
    outcome, codes = case().search()

    assert outcome.passed and outcome.checks.keys() == SEARCH.checks.keys()
    assert set(codes.plan.values()) == {"nvfp4"}
    assert outcome.facts["bits"] == pytest.approx(4.5, abs=0.01)


def test_kl_falls_as_bits_rise_and_follows_the_curve(case):
    budgets = [5, 6, 7.5]
    facts = [case().search(bits=bits)[0].facts for bits in budgets]

    assert all(one["bits"] <= bits for one, bits in zip(facts, budgets, strict=True))
    assert facts[0]["kl"] > facts[1]["kl"] > facts[2]["kl"]
    for one in facts:
        saved = sum(group["gain"] for group in one["groups"] if group["format"] == "fp8")
        assert one["kl"] == pytest.approx(one["curve"]["predicted"][0]["kl"] - saved, rel=0.35)
    json.dumps(facts, allow_nan=False)


def test_every_plan_is_within_its_budget_and_wastes_less_than_a_group(case):
    tiny = case(architecture="qwen3_moe")
    space = Space(take_inventory(tiny.source), tiny.spec)
    gains = st.fixed_dictionaries({group.name: st.floats(0.001, 1) for group in space.groups})

    @settings(derandomize=True, deadline=None, max_examples=50)
    @given(st.floats(4.52, 8), gains)
    def holds(bits, gains):
        plan = space.best_within(bits, gains)
        left = [group.cost for group in space.groups if plan[group.members[0].name] == "nvfp4"]
        assert 0 <= bits - space.bits(plan) < min(left) / space.weights
        assert check_groups(space.inventory, plan) == []

    holds()


def test_a_group_that_widening_harms_stays_narrow_whatever_the_budget(case):
    space = Space(take_inventory(case().source), case().spec)
    harmed = "model.layers.1.mlp.down_proj"
    damage = {"nvfp4": dict.fromkeys(space.uniform, 2.0), "fp8": {harmed: 3.0}}
    gains = group_gains(space, Sensitivity(3.0, damage))

    plan = space.best_within(math.inf, gains)

    assert [name for name, format in plan.items() if format == "nvfp4"] == [harmed]
    end = Curve(space, gains, 0.3, 0.1).points()[-1]
    assert end == pytest.approx({"bits": space.bits(plan), "kl": 0.1})


def test_widening_to_the_source_leaves_something_quantized(case):
    outcome, codes = case(format="fp8", method="rtn").search(bits=16)
    assert outcome.passed and set(codes.plan.values()) == {"fp8", SOURCE}


def test_best_is_refitted_to_its_plan(case):
    tiny = case(method="best")
    outcome, codes = tiny.search(bits=5.5)

    assert outcome.passed and outcome.facts["kl"] < measured(outcome)["uniform"]
    assert [path for path in codes.folder.iterdir() if path.is_dir()] == []
    first = "layer-00001.safetensors"
    changed = (codes.folder / first).read_bytes() != (tiny.codes / first).read_bytes()
    assert changed == outcome.facts["refitted"]
    assert {name: w.format.name for name, w in codes.layer(1).weights.items()} == {
        name: format for name, format in codes.plan.items() if ".1." in name
    }


@pytest.mark.parametrize("share", [0.3, 0.6])
def test_max_kl_finds_a_small_plan_that_meets_it(case, share):
    limit = share * measured(case().search(bits=6)[0])["uniform"]

    outcome, chosen = case().search(max_kl=limit)

    facts = outcome.facts
    target = limit * (1 - facts["margin"])
    assert outcome.passed and facts["kl"] <= target
    assert facts["bits"] < 8
    smaller = case().search(bits=max(4.5, facts["bits"] - 0.5))[1]
    held_out = Reference.run(StreamedModel(case().source, "cpu"), case().tokens["held_out"])
    assert measure(held_out, chosen).kl == pytest.approx(facts["kl"])
    assert measure(held_out, smaller).kl > target


def test_a_loose_limit_needs_no_widening(case):
    assert set(case().search(max_kl=50)[1].plan.values()) == {"nvfp4"}


def test_an_unreachable_limit_fails_and_names_the_best_kl(case):
    outcome, _ = case().search(max_kl=1e-6)

    (finding,) = outcome.checks["budget_holds"]
    assert not outcome.passed
    assert f"best KL possible is {outcome.facts['kl']:.4g}, at 8.00 bits" in finding.message


def test_a_budget_below_the_uniform_plan_fails_its_check(case):
    outcome, _ = case().search(bits=4.4)
    assert [finding.rule for finding in outcome.checks["budget_holds"]] == ["bit-budget"]


def test_stored_scores_without_a_finite_loss_make_no_plan(case, tmp_path):
    tiny = case()
    scores = shutil.copytree(tiny.score(), tmp_path / "scores")
    stored = json.loads((scores / "scores.json").read_text())
    (scores / "scores.json").write_text(json.dumps(stored | {"loss": float("inf")}))

    arguments = (tiny.source, tiny.dataset, tiny.codes, scores, tmp_path / "out", "cpu")
    outcome = search(tiny.request(bits=6), *arguments)

    assert outcome.checks["loss_is_finite"] and not (tmp_path / "out").exists()


@pytest.mark.parametrize("odd_one", ["self_attn.k_proj", "mlp.experts.1.down_proj"])
@pytest.mark.parametrize("format", ["fp8", SOURCE])
def test_a_split_group_is_caught(case, odd_one, format):
    tiny = case(architecture="qwen3_moe")
    space = Space(take_inventory(tiny.source), tiny.spec)

    (finding,) = check_groups(
        space.inventory, space.uniform | {f"model.layers.0.{odd_one}": format}
    )

    assert finding.severity == "error" and format in finding.message
