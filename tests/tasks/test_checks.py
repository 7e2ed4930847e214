import random

import pytest

from quant_pipeline.errors import Refusal
from quant_pipeline.schema.request import Request, parse_options
from quant_pipeline.tasks.answers import loops
from quant_pipeline.tasks.checks import judge
from quant_pipeline.tasks.evaluate import answer_size, fitting_cap, scoring_engine
from quant_pipeline.tasks.paired import Ratio
from tests.tiny_models import build_tiny_model

LISTED = {"sums": {"metric": "acc"}}


def scored(scores, response="", lengths=()):
    items = [{"score": one, "answer": str(one), "response": response} for one in scores]
    answers = [{"tokens": n, "capped": n >= 100, "looping": False} for n in lengths]
    return {"tasks": {"sums": items}, "answers": answers}


def judged(original, ours, **limits):
    outcome = judge(parse_options(limits), "vllm", LISTED, original, ours, 100)
    return outcome.facts, [(one.severity, one.message) for one in outcome.findings]


def test_the_original_passes_against_itself():
    facts, findings = judged(scored([1, 0] * 9), scored([1, 0] * 9), min_recovery="99%")
    assert not findings and facts["tasks"]["sums"]["interval"] == [1, 1]


def test_a_few_items_that_agree_prove_nothing_and_more_do():
    def findings(pairs):
        return judged(scored([1, 0] * pairs), scored([1, 0] * pairs, "other"), min_recovery=0.99)[1]

    ((severity, message),) = findings(9)
    assert severity == "unchecked" and "18 items are too few to tell: it needs about 392" in message
    assert findings(195) and not findings(197)


def test_a_worse_checkpoint_fails():
    original, ours = scored([1] * 80 + [0] * 20), scored([1] * 60 + [0] * 35 + [1] * 5)
    facts, ((severity, _),) = judged(original, ours, min_recovery="99 %")
    task = facts["tasks"]["sums"]
    assert (task["recovery"], task["flipped"]) == pytest.approx((65 / 80, 0.25))
    assert severity == "error"


def test_the_interval_holds_the_true_ratio_19_times_in_20():
    chance, held = random.Random(0), 0
    for _ in range(400):
        original = [chance.random() < 0.6 for _ in range(200)]
        ours = [chance.random() < (0.9 if right else 0.1) for right in original]
        low, high = Ratio.of(original, ours, identical=False).interval
        held += low <= 0.58 / 0.6 <= high
    assert 0.92 < held / 400 < 0.985


@pytest.mark.parametrize(
    "original, ours, severities",
    [(40, 41, []), (40, 60, ["error"]), (40, 44, ["unchecked"]), (100, 100, ["unchecked"])],
)
def test_the_gate_on_length(original, ours, severities):
    models = (scored([1], lengths=[tokens] * 50) for tokens in (original, ours))
    facts, findings = judged(*models, max_length_increase="10%")
    assert facts["answers"]["increase"] == pytest.approx(ours / original - 1)
    assert [severity for severity, _ in findings] == severities


def test_a_loop_is_a_passage_that_repeats_to_the_end():
    assert loops("Well. " + "It is what it is, and " * 4 + "It is wh")
    assert loops("a" * 60)
    assert not loops("-" * 80 + " A rule, and then ordinary words, ha ha ha ha")


@pytest.mark.parametrize("typed", ["99", "1", 1, "0.99%", "101%", "most", -0.5, "nan"])
def test_a_share_that_is_unclear_is_refused(typed):
    with pytest.raises(Refusal, match="--min-recovery"):
        parse_options({"min_recovery": typed})


def request(**options):
    return Request(model="org/model", revision="one", format="nvfp4", device="cpu", **options)


def test_a_cap_alone_asks_for_answers():
    assert answer_size(request()) == (0, 0)
    assert answer_size(request(answer_tokens=8)) == (32, 8)


def test_the_usual_cap_shrinks_to_the_context_and_a_chosen_one_is_refused(tmp_path):
    model = build_tiny_model("llama", tmp_path, max_position_embeddings=256)
    room = fitting_cap(request(answers=4), model)
    assert 0 < room < 256
    assert fitting_cap(request(answers=4, answer_tokens=room), model) == room
    assert fitting_cap(request(answers=4, answer_tokens=8), model) == 8
    with pytest.raises(Refusal, match="context of 256") as refused:
        fitting_cap(request(answers=4, answer_tokens=room + 1), model)
    assert f"--answer-tokens {room} or less" in refused.value.fix


@pytest.mark.parametrize(
    "engine, cause, fix",
    [
        ("vllm", "No vllm that can serve it is configured", "QUANT_PIPELINE_ENGINE_VLLM"),
        ("trtllm", "gives no log probabilities", "Add vllm or sglang"),
        ("transformers", "can't hold the whole model", "name another engine"),
    ],
)
def test_an_engine_that_cannot_score_is_refused_for_its_own_reason(engine, cause, fix):
    listed = {"sums": {"needs_log_probabilities": True}}
    with pytest.raises(Refusal, match=cause) as refused:
        scoring_engine(request(engine=engine), {}, listed, source_bytes=10**15)
    assert fix in refused.value.fix
