"""A prefix that documents share is context: it isn't scored, and it leaves room for the rest."""

import pytest

from quant_pipeline.data.dataset import build_dataset, load_tokens
from quant_pipeline.runtime.layer import Batch, HiddenStates
from quant_pipeline.runtime.reference import Reference
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.runtime.unscored import load_unscored
from quant_pipeline.schema.request import Options
from tests.data.helpers import stories, write_jsonl

# About 220 tokens. No other text has these letters, so they show where the prefix went.
PROMPT = " ".join("QZ" * (1 + number % 3) for number in range(44))
SHAPES = {
    "chat": lambda text, _: {"system": PROMPT, "prompt": text, "answer": "No."},
    "text": lambda text, _: f"{PROMPT} {text}",
    "ids": lambda text, tokenizer: {"input_ids": tokenizer.encode(f"{PROMPT} {text}")},
}


def build(model, tmp_path, length, **options):
    request = Options(samples=8, length=length, **options)
    outcome = build_dataset(request, model, out := tmp_path / "dataset", "cpu")
    return outcome, out, StreamedModel(model, "cpu", unscored=load_unscored(out))


def scored_text(tokenizer, streamed, tokens):
    return tokenizer.decode([one for row in tokens for one in streamed.labels(row) if one >= 0])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("length", "words"), [(256, 40), (256, 4), (128, 40), (128, 4)])
def test_a_prefix_is_fitted_whole_once_and_never_scored(
    model, tokenizer, tmp_path, shape, length, words
):
    rows = [SHAPES[shape](text, tokenizer) for text in stories(200, words)]
    file = str(write_jsonl(tmp_path / "a.jsonl", rows))
    outcome, out, streamed = build(model, tmp_path, length, calibration=[file])
    assert outcome.findings == []
    first, *others = load_tokens(out, "calibration")
    assert PROMPT[:100] in tokenizer.decode(first)
    prefix_ids = set(tokenizer.encode(PROMPT, add_special_tokens=False)) - {*tokenizer.encode(" ")}
    assert all(0 < sum(int(one) in prefix_ids for one in row) < length / 4 for row in others)
    for part in ("held_out", "search"):
        text = scored_text(tokenizer, streamed, load_tokens(out, part))
        assert "Q" not in text and text.count("#") > 30


def test_a_short_prefix_stays_whole_and_is_left_out_of_the_kl(model, tokenizer, tmp_path):
    texts = [f"{PROMPT[:50]} {text}" for text in stories(16, 40)]
    file = str(write_jsonl(tmp_path / "a.jsonl", texts))
    outcome, out, streamed = build(model, tmp_path, 128, calibration=[file])
    assert load_tokens(out, "calibration").tolist() == [
        tokenizer.encode(t)[:128] for t in texts[:8]
    ]
    assert outcome.facts["prefix_tokens"]["held_out"] >= 4 * 40

    reference = Reference.run(streamed, load_tokens(out, "held_out"))
    hidden = reference.last.clone()
    hidden[:, :40] = 0
    damaged = HiddenStates([Batch(reference.tokens, hidden, [])])
    assert reference.qualities(damaged)[0].kl == pytest.approx(0, abs=1e-6)
    streamed.unscored = {}
    assert reference.qualities(damaged)[0].kl > 1e-3


def test_a_rare_prefix_changes_no_tokens(model, tokenizer, tmp_path):
    texts = stories(16, 40)
    texts[0], texts[7] = (f"{PROMPT[:110]} {texts[number]}" for number in (0, 7))
    request = Options(
        calibration=[str(write_jsonl(tmp_path / "a.jsonl", texts))], samples=8, length=320
    )
    outcome = build_dataset(request, model, tmp_path, "cpu")
    assert outcome.facts["prefix_tokens"]["calibration"] > 320 / 4
    assert load_tokens(tmp_path, "calibration")[7].tolist() == tokenizer.encode(texts[7])[:320]


def test_the_first_document_with_a_prefix_may_be_held_out(model, tokenizer, tmp_path):
    """It is too short for a sequence, so it waits in a pack while long ones fill calibration."""
    texts = [*stories(1, 1), *stories(8, 40, seed=1), *stories(100, 4, seed=2)]
    file = str(write_jsonl(tmp_path / "a.jsonl", [f"{PROMPT} {text}" for text in texts]))
    _, out, streamed = build(model, tmp_path, 256, calibration=[file])
    text = scored_text(tokenizer, streamed, load_tokens(out, "held_out"))
    assert "0.0#" in text and "Q" not in text


def test_even_the_first_evaluation_document_has_no_scored_prefix(model, tokenizer, tmp_path):
    fitted, fixed = (
        str(write_jsonl(tmp_path / f"{n}.jsonl", [f"{PROMPT} {s}" for s in stories(20, 40, n)]))
        for n in range(2)
    )
    outcome, out, streamed = build(model, tmp_path, 128, calibration=[fitted], evaluation=fixed)
    text = scored_text(tokenizer, streamed, load_tokens(out, "held_out"))
    assert outcome.findings == [] and "Q" not in text and "#1.0#" in text
