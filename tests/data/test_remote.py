"""Hub data sets against a mock of the hub, `save_to_disk` folders, and a real S3 server."""

import gzip
import hashlib
import json
from urllib.parse import unquote, urlsplit

import datasets
import pytest
from huggingface_hub import HfFileSystem, constants

from quant_pipeline.data.hub import HubDataset, parse_hub_dataset
from quant_pipeline.data.sources import open_source
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.files import locate
from tests.data.helpers import read, stories, write_jsonl
from tests.mock_hub import serve
from tests.servers import minio  # noqa: F401

NAME = "org/texts"
COMMIT = "c0ffee" + "0" * 34
CARD = """---
configs:
- config_name: en
  data_files:
  - {split: test, path: en-test.jsonl}
  - {split: train, path: [en-train-0.jsonl, en-train-1.jsonl]}
- config_name: fr
  data_files: fr-train.jsonl
---
"""
TEXTS = {
    name: stories(10, seed=seed)
    for seed, name in enumerate(("en-train-0", "en-train-1", "en-test", "fr-train"))
}
FILES = {"README.md": CARD.encode()} | {
    f"{name}.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    for name, texts in TEXTS.items()
}


def answer(url):
    steps = unquote(urlsplit(url).path).strip("/").split("/")
    is_api = steps[0] == "api"
    _, owner, name, *rest = steps[is_api:]
    if f"{owner}/{name}" != NAME:
        return 404, {"X-Error-Code": "RepoNotFound"}, b""
    if rest[1:2] not in ([], ["main"], [COMMIT]):
        return 404, {"X-Error-Code": "RevisionNotFound"}, b""
    if is_api and rest[:1] in (["tree"], ["paths-info"]):
        entries = [{"type": "file", "path": p, "size": len(c), "oid": p} for p, c in FILES.items()]
        return 200, {}, json.dumps(entries).encode()
    if is_api:
        return 200, {}, json.dumps({"id": NAME, "sha": COMMIT}).encode()
    if (content := FILES.get("/".join(rest[2:]))) is None:
        return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, b""
    return 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()}, content


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """Points both libraries at the mock, and yields the addresses that it is asked for."""
    asked = []
    with serve(lambda method, url, body: asked.append(url) or answer(url)) as url:
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", url)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        HfFileSystem.clear_instance_cache()
        yield asked


def test_a_hub_data_set_is_streamed_at_a_pinned_commit(build, tokenizer, requests):
    _, parts = build("org/texts:en")
    assert parts["calibration"] == [tokenizer(t).input_ids[:32] for t in TEXTS["en-train-0"][:4]]
    assert open_source("org/texts:en").identity()["commit"] == COMMIT
    downloads = [url for url in requests if "/resolve/" in url]
    assert all(COMMIT in url for url in downloads)
    assert not any("en-train-1" in url for url in downloads)


def test_a_config_and_a_split_are_chosen(requests):
    assert read("org/texts:en:test")[0] == TEXTS["en-test"]
    assert read("hf://datasets/org/texts@main:fr")[0] == TEXTS["fr-train"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("org/typo", "neither a file, a folder nor a data set"),
        ("org/texts@v9:en", "no such revision"),
        ("org/texts", r"org/texts:CONFIG:SPLIT.*'en', 'fr'"),
        ("org/texts:de", r"'de' not found.*'en', 'fr'"),
        ("org/texts:en:dev", "no split 'dev'.*test, train"),
    ],
)
def test_a_wrong_name_is_refused(requests, source, message):
    with pytest.raises(Refusal, match=message):
        read(source)


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("org/texts::test", (None, None, "test")),
        ("https://huggingface.co/datasets/org/texts/", (None, None, None)),
        ("https://huggingface.co/datasets/org/texts/tree/v2", ("v2", None, None)),
        ("huggingface.co/datasets/org/texts/viewer/en/test?row=3", (None, "en", "test")),
    ],
)
def test_typed_and_pasted_names(text, fields):
    assert parse_hub_dataset(text) == HubDataset("org/texts", *fields)


def saved_splits():
    splits = {"test": ["Not this"], "train": stories(20)}
    return datasets.DatasetDict(
        {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in splits.items()}
    )


def test_a_saved_data_set_gives_its_training_split(tmp_path):
    saved_splits().save_to_disk(tmp_path)
    assert read(tmp_path)[0] == stories(20)
    assert read(tmp_path / "test")[0] == ["Not this"]


@pytest.mark.slow
def test_files_folders_and_saved_data_sets_on_s3(minio, tmp_path):  # noqa: F811
    bucket, texts = minio.new_bucket(), stories(20)
    jsonl = write_jsonl(tmp_path / "a.jsonl", texts[:10]).read_bytes()
    locate(f"{bucket}/texts/a.jsonl.gz").write_bytes(gzip.compress(jsonl))
    datasets.Dataset.from_dict({"text": texts[10:]}).to_parquet(tmp_path / "b.parquet")
    locate(f"{bucket}/texts/b.parquet").write_bytes((tmp_path / "b.parquet").read_bytes())
    saved_splits().save_to_disk(f"{bucket}/saved")

    assert read(f"{bucket}/texts/a.jsonl.gz")[0] == texts[:10]
    assert read(f"{bucket}/texts/")[0] == read(f"{bucket}/saved")[0] == texts
    before = open_source(f"{bucket}/texts").identity()
    locate(f"{bucket}/texts/a.jsonl.gz").write_bytes(gzip.compress(jsonl.partition(b"\n")[2]))
    assert open_source(f"{bucket}/texts").identity() != before
    assert read(f"{bucket}/texts/")[0] == texts[1:]
    with pytest.raises(Refusal, match="doesn't exist"):
        open_source(f"{bucket}/absent.jsonl")
