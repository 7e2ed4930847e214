import re
import shutil

import pytest

from quant_pipeline.data import sources
from quant_pipeline.data.dataset import dataset_identity
from quant_pipeline.errors import Refusal
from quant_pipeline.schema.request import Options
from quant_pipeline.schema.steps import DATA
from tests.data.helpers import errors, stories, write_jsonl


def origins(tokenizer, sequences):
    return {mark for ids in sequences for mark in re.findall(r"#\d+\.\d+#", tokenizer.decode(ids))}


def test_long_documents_give_their_first_tokens(build, tokenizer, tmp_path):
    texts = stories(40, words=400)
    outcome, parts = build(write_jsonl(tmp_path / "a.jsonl", texts), samples=16, length=64)
    openings = [tokenizer(text).input_ids[:64] for text in texts]
    assert parts["calibration"] == openings[:16]
    assert sorted(parts["search"] + parts["held_out"]) == sorted(openings[16:32])
    assert outcome.facts["sequences"] == {"calibration": 16, "search": 8, "held_out": 8}
    assert outcome.facts["rows_read"] == 32
    assert outcome.checks == {name: [] for name in DATA.checks}


@pytest.mark.parametrize(("documents", "words"), [(200, 1), (8, 60), (3, 200), (2, 200)])
def test_packed_or_windowed_parts_are_full_and_disjoint(
    build, tokenizer, tmp_path, documents, words
):
    path = write_jsonl(tmp_path / "a.jsonl", stories(documents, words))
    outcome, parts = build(path, samples=8, length=48)
    assert outcome.findings == []
    assert outcome.facts["sequences"] == {"calibration": 8, "search": 4, "held_out": 4}
    fitted = parts["calibration"] + parts["search"]
    assert origins(tokenizer, parts["held_out"])
    assert not origins(tokenizer, parts["held_out"]) & origins(tokenizer, fitted)
    for ids in fitted + parts["held_out"]:
        assert ids[0] == tokenizer.bos_token_id
        assert not set(ids[1:]) & set(tokenizer.all_special_ids)


def test_windows_follow_on_from_each_other(build, tokenizer, tmp_path):
    texts = stories(3, words=600)
    _, parts = build(write_jsonl(tmp_path / "a.jsonl", texts), samples=64)
    joined = [token for ids in parts["calibration"] for token in ids[1:]]
    assert joined == tokenizer(texts[0]).input_ids[1 : 1 + 64 * 31]


def test_chats_use_the_template_and_start_once(build, tokenizer, tmp_path):
    chats = [[{"role": "user", "content": text}] for text in stories(8)]
    _, parts = build(write_jsonl(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats]))
    assert parts["calibration"][0] == tokenizer.apply_chat_template(chats[0]).input_ids[:32]
    assert parts["calibration"][0].count(tokenizer.bos_token_id) == 1


def test_chats_that_the_template_rejects_are_named(build, model, tmp_path):
    strict = shutil.copytree(model, tmp_path / "strict")
    (strict / "chat_template.jinja").write_text("{{ raise_exception('Roles must alternate') }}")
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Why?", "response": "Because."}])
    with pytest.raises(Refusal, match=r"line 1: rejected by the chat template \(Roles must"):
        build(path, model=strict)


def test_a_shared_opening_is_used_once(build, tmp_path):
    opening = stories(1, seed=9)[0]
    outcome, parts = build(write_jsonl(tmp_path / "a.jsonl", [opening + s for s in stories(8)]))
    assert outcome.findings == []
    assert len({tuple(ids) for part in parts.values() for ids in part}) == 8


def test_duplicates_and_empty_rows_leave_the_digest_alone(build, tmp_path):
    texts = stories(8)
    clean, _ = build(write_jsonl(tmp_path / "a.jsonl", texts))
    messy, _ = build(write_jsonl(tmp_path / "b.jsonl", [texts[0], "", *texts]))
    other, _ = build(write_jsonl(tmp_path / "c.jsonl", texts[::-1]))
    assert clean.facts["digest"] == messy.facts["digest"] != other.facts["digest"]
    assert messy.facts["rows_skipped"] == 2


def test_sources_take_turns_and_make_up_for_each_other(build, tokenizer, tmp_path):
    few = write_jsonl(tmp_path / "a.jsonl", stories(2, seed=1))
    many = write_jsonl(tmp_path / "b.jsonl", stories(20, seed=2))
    _, parts = build(few, many, samples=6)
    marks = [origins(tokenizer, [ids]).pop() for ids in parts["calibration"]]
    assert marks == ["#1.0#", "#2.0#", "#1.1#", "#2.1#", "#2.2#", "#2.3#"]
    with pytest.raises(Refusal, match="No source has a column 'txet'"):
        build(few, many, column="txet")


def test_evaluation_text_replaces_the_held_out_part(build, tokenizer, tmp_path):
    texts = stories(5, seed=1)
    evaluation = str(write_jsonl(tmp_path / "fixed.jsonl", texts))
    outcome, parts = build(write_jsonl(tmp_path / "a.jsonl", stories(6)), evaluation=evaluation)
    assert outcome.findings == []
    assert parts["held_out"] == [tokenizer(text).input_ids[:32] for text in texts[:2]]


def test_evaluating_on_calibration_text_fails(build, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", stories(8))
    outcome, _ = build(path, evaluation=str(path))
    assert "2 of its documents are in the calibration" in errors(outcome, "no_overlap")[0].message


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (stories(5, words=3), "3 of the 4 sequences"),
        (["Too short"], "0 of the 4 sequences"),
        (stories(1, words=200), "needs documents of its own"),
        ([f"{number}" + "<pad>" * 40 for number in range(8)], "are padding"),
    ],
)
def test_too_little_real_text_fails(build, tmp_path, texts, message):
    outcome, _ = build(write_jsonl(tmp_path / "a.jsonl", texts))
    assert message in errors(outcome, "enough_real_tokens")[0].message


def test_a_tokenizer_of_another_model_fails(build, model, tmp_path):
    narrow = shutil.copytree(model, tmp_path / "narrow")
    config = narrow / "config.json"
    config.write_text(config.read_text().replace('"vocab_size": 320', '"vocab_size": 100'))
    outcome, _ = build(write_jsonl(tmp_path / "a.jsonl", stories(8)), model=narrow)
    assert "has 100 embeddings" in errors(outcome, "enough_real_tokens")[0].message


def test_an_empty_file_is_refused(build, tmp_path):
    with pytest.raises(Refusal, match=r"a\.jsonl has no rows"):
        build(write_jsonl(tmp_path / "a.jsonl", []))


def identity(model, source, samples=4, length=32, **options):
    request = Options(calibration=[str(source)], samples=samples, length=length, **options)
    return dataset_identity(request, model)


def test_the_identity_follows_content_and_not_the_method(model, tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", ["One"])
    first = identity(model, path)
    assert identity(model, write_jsonl(path, ["One"]), method="rtn", bits=6) == first
    assert identity(model, path, samples=5) != first
    assert identity(model, write_jsonl(path, ["Two"])) != first

    monkeypatch.setattr(sources, "MAX_HASHED_BYTES", 0)
    large = identity(model, path)
    assert identity(model, path) == large != identity(model, write_jsonl(path, ["Three"]))


@pytest.mark.parametrize(
    "name",
    ["additional_chat_templates/tool_use.jinja", "source.spm", "bpe.codes", "tekken.json"],
)
def test_the_identity_follows_every_file_of_the_tokenizer(model, tmp_path, name):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    (file := folder / name).parent.mkdir(exist_ok=True)
    file.write_text("{}")
    first = identity(folder, "self")
    (folder / "README.md").write_text("A model card.")
    assert identity(folder, "self") == first
    file.write_text("{ }")
    assert identity(folder, "self") != first


def test_one_document_is_not_advised_a_lower_length(build, tmp_path):
    outcome, _ = build(write_jsonl(tmp_path / "a.jsonl", stories(1, words=200)))
    assert "--length" not in errors(outcome, "enough_real_tokens")[0].fix


def test_the_identity_refuses_at_once(model, tmp_path):
    for missing in (tmp_path / "absent", "data/absent.jsonl"):
        with pytest.raises(Refusal, match="doesn't exist"):
            identity(model, missing)
    with pytest.raises(Refusal, match="pass the limit of 67,108,864 tokens"):
        identity(model, "self", samples=65_536, length=2048)
