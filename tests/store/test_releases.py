from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from quant_pipeline.cli import rollback
from quant_pipeline.errors import Refusal
from quant_pipeline.fs import files
from quant_pipeline.schema.request import Request
from quant_pipeline.store.releases import (
    all_current,
    current,
    history,
    publish,
    published_name,
    roll_back,
)
from tests.store.helpers import FAILED, release, writes


def test_a_pointer_keeps_its_history(store):
    for revision in ["a", "b", "b"]:
        release(store, revision)
    other = release(store, "a", model="../../org/model")
    assert [entry.revision for entry in history(store, "org/model", "fp8")] == ["a", "b"]
    latest = current(store, "org/model", "fp8")
    assert (files.locate(latest.checkpoints["layout"]) / "weights").read_bytes() == b"b"
    assert sorted(all_current(store), key=lambda entry: entry.model) == [other, latest]


def test_a_failed_checkpoint_is_never_published(store):
    good = release(store, "a")
    failed = store.build("release", {}, writes(outcome=FAILED))
    with pytest.raises(Refusal):
        publish(store, Request(model="org/model", revision="b", format="fp8"), "b", failed, {}, {})
    assert current(store, "org/model", "fp8") == good


def test_publishers_at_once_lose_nothing(store):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda revision: release(store, revision), "abcd"))
    entries = history(store, "org/model", "fp8")
    assert [entry.number for entry in entries] == [1, 2, 3, 4]
    assert sorted(entry.revision for entry in entries) == list("abcd")


def test_rolling_back_twice_goes_back_twice(store):
    for revision in "abc":
        release(store, revision)
    assert [roll_back(store, "org/model", "fp8").revision for _ in range(2)] == ["b", "a"]
    with pytest.raises(Refusal, match="no earlier release"):
        roll_back(store, "org/model", "fp8")
    assert roll_back(store, "org/model", "fp8", number=3).revision == "c"


def test_a_model_is_found_by_the_last_part_of_its_name(store):
    for model in ("/models/llama", "org/Qwen", "other/qwen"):
        release(store, "a", model)
    assert published_name(store, "llama") == "/models/llama"
    assert published_name(store, "ORG/qwen") == "org/Qwen"
    assert published_name(store, "else/llama") == "else/llama"
    with pytest.raises(Refusal, match="org/Qwen or other/qwen"):
        published_name(store, "qwen")


def test_no_rollback_to_a_damaged_checkpoint(store):
    old, new = release(store, "a"), release(store, "b")
    (files.locate(old.checkpoints["layout"]) / "weights").write_bytes(b"z")
    with pytest.raises(Refusal, match="damaged"):
        roll_back(store, "org/model", "fp8")
    assert current(store, "org/model", "fp8") == new


def test_a_failed_delivery_names_the_release_to_try_again(store, tmp_path, monkeypatch):
    (blocked := tmp_path / "output").write_text("A file is in the way.")
    entry = f"models:\n- model: org/model\n  formats: [fp8]\n  output: {blocked}\n"
    (watchlist := tmp_path / "watch.yaml").write_text(entry)
    monkeypatch.setenv("QUANT_PIPELINE_WATCHLIST", str(watchlist))
    release(store, "a", engine=["transformers"])
    arguments = ["org/model", "--format", "fp8", "--to", "1", "--store", store.url]
    assert "`rollback --to 1`" in str(CliRunner().invoke(rollback.command, arguments).exception)


def test_a_rollback_says_that_a_typed_output_stays_as_it_is(store):
    release(store, "a")
    release(store, "b", output="/served")
    arguments = ["org/model", "--format", "fp8", "--store", store.url]
    assert "not the copy in /served" in CliRunner().invoke(rollback.command, arguments).stderr
