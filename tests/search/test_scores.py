import math
import weakref

import pytest
import torch
from scipy.stats import spearmanr

from quant_pipeline.calibration.codes import Codes
from quant_pipeline.formats import SOURCE
from quant_pipeline.runtime.gradients import fisher_direction
from quant_pipeline.runtime.layer import Layer
from quant_pipeline.runtime.reference import Reference
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.search.checks import check_loss
from quant_pipeline.search.fisher import Sensitivity, streamed_sensitivity
from quant_pipeline.search.measurements import measure
from quant_pipeline.search.scores import group_gains, load_scores
from quant_pipeline.search.space import Space


def test_directions_have_the_fisher_matrix_as_their_covariance():
    p = torch.tensor([0.7, 0.2, 0.09, 0.01])
    directions = fisher_direction(p.repeat(50_000, 1), torch.Generator().manual_seed(0))
    torch.testing.assert_close(directions.T.cov(), p.diag() - p.outer(p), atol=4e-3, rtol=0)


@pytest.mark.parametrize(
    "setting",
    [
        {},
        {"architecture": "qwen2", "format": "int4_awq", "method": "best"},
        {"architecture": "qwen3", "format": "mxfp4", "rotate": 32},
        {"architecture": "qwen3_moe"},
        {"architecture": "qwen3_5"},
    ],
    ids=["plain", "folds-and-biases", "rotation", "experts", "linear-attention"],
)
def test_damage_predicts_the_kl_of_quantizing_one_group(case, setting):
    tiny = case(**setting)
    model, codes, tokens = (
        StreamedModel(tiny.source, "cpu"),
        Codes(tiny.codes),
        tiny.tokens["search"],
    )
    damage = streamed_sensitivity(model, codes, tokens).damage[tiny.spec.format]
    reference = Reference.run(model, tokens)

    predicted, measured = [], []
    for group in Space(model.inventory, tiny.spec).groups:
        alone = {linear.name: tiny.spec.format for linear in group.members}
        predicted.append(sum(damage.get(name, 0) for name in alone))
        plan = dict.fromkeys(tiny.spec.linears, SOURCE) | alone
        measured.append(measure(reference, codes.with_plan(plan)).kl)

    assert spearmanr(predicted, measured).statistic > 0.7
    assert 0.5 < sum(predicted) / sum(measured) < 2


def test_scoring_keeps_no_layer_that_it_has_finished(case, monkeypatch):
    made, with_overlay = [], Layer.with_overlay

    def watched(layer, *args, **options):
        made.append(weakref.ref(candidate := with_overlay(layer, *args, **options)))
        return candidate

    monkeypatch.setattr(Layer, "with_overlay", watched)
    tiny = case()
    streamed_sensitivity(
        StreamedModel(tiny.source, "cpu"), Codes(tiny.codes), tiny.tokens["search"]
    )

    assert made and [layer().name for layer in made if layer() and layer().parameters] == []


def test_an_fp8_cache_does_not_hide_keys_and_values_from_the_gradient(case):
    plain, cached = (load_scores(tiny.score()).gains for tiny in (case(), case(kv_cache=True)))
    assert cached == pytest.approx(plain)


@pytest.mark.parametrize("broken", ["nvfp4", "fp8"])
def test_a_score_that_is_not_finite_is_named(case, broken):
    space = Space(StreamedModel(case().source, "cpu").inventory, case().spec)
    damage = {broken: {"model.layers.1.mlp.down_proj": math.nan}}

    (finding,) = check_loss(3.0, group_gains(space, Sensitivity(3.0, damage)))

    assert (finding.severity, finding.subject) == ("error", "model.layers.1.mlp.down_proj")
