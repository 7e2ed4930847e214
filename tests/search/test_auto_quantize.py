import pytest
from scipy.stats import spearmanr

from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.search.auto_quantize import (
    auto_quantize_sensitivity,
    load_whole_model,
    run_auto_quantize,
)
from quant_pipeline.search.checks import check_loss
from quant_pipeline.search.scores import load_scores
from tests.pairs import in_full_matrix


@pytest.mark.parametrize(
    "setting",
    [
        {},
        {"architecture": "qwen2", "format": "int4_awq", "method": "best"},
        {"architecture": "qwen3_moe"},
        {"format": "w4a8"},
        *in_full_matrix({"architecture": "qwen3_5"}),
        {"architecture": "qwen3_5_multimodal"},
    ],
    ids=lambda setting: " ".join(setting.values()) or "llama",
)
def test_its_scores_make_a_plan_that_beats_the_uniform_one(case, setting):
    tiny = case(**setting)
    outcome, codes = tiny.search("auto_quantize", bits=6)
    scores = load_scores(tiny.score("auto_quantize"))

    assert outcome.passed
    assert min(scores.gains.values()) > 0
    assert set(codes.plan.values()) == {tiny.spec.format, tiny.spec.wider}
    assert outcome.facts["kl"] < outcome.facts["curve"]["measured"][0]["kl"]


def test_both_scorers_rank_nearest_rounding_alike(case):
    tiny = case(method="rtn")
    ours, theirs = (load_scores(tiny.score(name)).gains for name in ("streamed", "auto_quantize"))
    assert spearmanr(list(ours.values()), list(theirs.values())).statistic > 0.6


@pytest.mark.plants("calibration-path")
def test_a_backbone_without_its_head_is_caught_before_calibration(case):
    """Model-Optimizer#957."""
    tiny = case(architecture="qwen3_5")
    streamed, tokens = StreamedModel(tiny.source, "cpu"), tiny.tokens["calibration"][:1]
    whole = load_whole_model(streamed)
    arguments = (streamed.inventory, tiny.spec, tokens)

    sensitivity = auto_quantize_sensitivity(whole.get_decoder(), *arguments)

    (finding,) = check_loss(sensitivity.loss, {})
    assert finding.severity == "error" and "output head" in finding.message

    # Left to itself, ModelOpt calibrates every format first and then dies.
    whole.forward = whole.get_decoder().forward
    with pytest.raises(AttributeError, match="loss"):
        run_auto_quantize(whole, *arguments, effective_bits=6)
