import json

import pytest

from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.hub.fetch import content_digest, fetch_config, fetch_model, resolve_model
from quant_pipeline.hub.names import parse_model
from tests.mock_hub import hub as hub
from tests.mock_hub import model_files, save_files


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" org/Model-1.5B ", ("org/Model-1.5B", None)),
        ("org/model@refs/pr/3", ("org/model", "refs/pr/3")),
        ("gpt2", ("gpt2", None)),
        ("https://huggingface.co/org/model/", ("org/model", None)),
        ("huggingface.co/org/model?library=transformers#usage", ("org/model", None)),
        ("https://hf.co/org/model/blob/v2/config.json", ("org/model", "v2")),
        ("https://huggingface.co/org/model/tree/refs%2Fpr%2F3", ("org/model", "refs/pr/3")),
        ("S3://bucket//models/a/", ("s3://bucket/models/a", None)),
    ],
)
def test_typed_names(text, expected):
    assert parse_model(text) == expected


@pytest.mark.parametrize(
    "text",
    ["", "org/../../x", "a/b/c", "org/a b", "org/a|b", "a/b@../..", "ftp://x/y", "s3://b/../c"],
)
def test_names_that_are_no_model(text):
    with pytest.raises(Refusal):
        parse_model(text)


def test_only_the_model_is_fetched(hub):
    extras = ["onnx/model.onnx", "pytorch_model.bin", "consolidated.safetensors", "a/config.json"]
    commit = hub.commit("Org/Model", model_files() | dict.fromkeys(extras, b"extra"))
    ref = resolve_model("org/model")
    assert (ref.name, ref.revision) == ("Org/Model", commit)

    config = fetch_config(ref)
    assert not list(config.glob("*.safetensors"))
    index = json.loads((config / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {"model.norm.weight": "model.safetensors"}
    assert {path.name: path.read_bytes() for path in fetch_model(ref).iterdir()} == model_files()

    hub.requests.clear()
    fetch_model(ref)
    assert hub.requests == []


def test_content_follows_the_weights_and_not_the_card(hub, tmp_path):
    def digests(files):
        hub.commit("org/model", files)
        sources = "org/model", save_files(tmp_path / "model", files)
        return [content_digest(resolve_model(source)) for source in sources]

    first = digests(model_files())
    assert digests(model_files() | {"README.md": b"Reworded."}) == first
    assert not set(digests(model_files(seed=1))) & set(first)
    assert digests(model_files()) == first


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("org/typo", "Check the spelling"),
        ("org/gated", "Accept its terms"),
        ("org/gated@v9", "no such revision"),
        ("org/quantized", "already quantized"),
        ("org/pickled", "only as pickles"),
        ("./nowhere", "There is no folder"),
    ],
)
def test_refusals(hub, text, words):
    hub.commit("org/gated", model_files(), gated=True)
    hub.commit("org/quantized", model_files(quantization_config={"quant_method": "hqq"}))
    hub.commit("org/pickled", {"config.json": b"{}", "pytorch_model.bin": b""})
    with pytest.raises(Refusal, match=words) as caught:
        fetch_config(resolve_model(text))
    assert not isinstance(caught.value, Unavailable)


def test_an_outage_passes_and_a_known_model_still_resolves(hub):
    hub.commit("org/known", model_files())
    hub.commit("org/new", model_files(), broken=True)
    known = resolve_model("org/known")
    hub.repositories["org/known"].broken = True
    assert resolve_model("org/known") == known
    with pytest.raises(Unavailable):
        resolve_model("org/new")


def test_a_folder_that_changes_during_a_run(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = save_files(tmp_path / "model@2", model_files())
    ref = resolve_model("~/model@2/")
    assert str(fetch_model(ref)) == ref.name == folder
    save_files(tmp_path / "model@2", model_files(seed=1))
    with pytest.raises(Refusal, match="has changed"):
        fetch_model(ref)
