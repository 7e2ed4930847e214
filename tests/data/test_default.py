"""A model that is too large to write its own data gets public chats, from a mock of the hub."""

import json
from pathlib import Path

import yaml

from quant_pipeline import api
from quant_pipeline.data import default
from quant_pipeline.data.dataset import dataset_identity
from quant_pipeline.data.hub import parse_hub_dataset
from quant_pipeline.hub.fetch import ModelRef
from quant_pipeline.stages.resolve import resolve_request
from quant_pipeline.watch.recipes import moves_pointer
from quant_pipeline.watch.watchlist import load_watchlist
from tests.data import test_remote
from tests.data.helpers import stories
from tests.data.test_remote import requests as requests
from tests.preflight.rehearsal.helpers import QWEN3_235B, config_only
from tests.watch.conftest import watch as watch

CHATS = parse_hub_dataset(default.PUBLIC_CHATS)
CARD = "---\nconfigs:\n- config_name: default\n  data_files:\n  - {split: %s, path: a.jsonl}\n---\n"


def resolve(folder, **given):
    model = ModelRef("org/model", "0" * 40)
    entry = load_watchlist().entry_for(model.name, "fp8")
    options = {"device": "cpu", "engine": "vllm"} | given
    return resolve_request(model, "fp8", options, entry, lambda _: folder), entry


def test_only_a_large_model_without_data_gets_them(model, tmp_path, requests):
    large = config_only(tmp_path, QWEN3_235B, num_hidden_layers=2, vocab_size=2**28)
    assert resolve(model)[0].calibration == ["self"]
    assert resolve(large, calibration="self")[0].calibration == ["self"]
    chosen, _ = resolve(large)
    assert chosen.chosen == {"calibration"} and "UltraChat" in chosen.calibration_reason
    assert dataset_identity(chosen, large)["calibration"][0]["commit"] == CHATS.revision
    assert not requests
    assert not default.with_default_data(chosen, large, "cuda", 2**50).chosen


def test_a_watched_model_that_gets_them_follows_its_recipe(tmp_path, watch):
    large = config_only(tmp_path, QWEN3_235B, num_hidden_layers=2, vocab_size=2**28)
    watch("models: [{model: org/model, format: fp8, engine: vllm, evaluation: org/texts}]")
    assert moves_pointer(*resolve(large))


def test_a_run_streams_them_and_pins_them_in_its_recipe(model, requests, light_run, monkeypatch):
    turns = ([{"role": "user", "content": text}] for text in stories(40))
    rows = "".join(json.dumps({"prompt_id": "x", "messages": one}) + "\n" for one in turns)
    files = {"README.md": (CARD % CHATS.split).encode(), "a.jsonl": rows.encode()}
    for name, value in {"FILES": files, "COMMIT": CHATS.revision, "NAME": CHATS.name}.items():
        monkeypatch.setattr(test_remote, name, value)
    monkeypatch.setattr(default, "_surely_fits", lambda *_: False)
    monkeypatch.setattr(default, "USABLE", 1e-6)
    result = api.quantize(model, "fp8", api.Options(method="gptq", samples=4, length=32))
    assert result.status == "published", result.findings
    assert any("UltraChat" in finding.message for finding in result.findings)
    (folder,) = result.checkpoints.values()
    (pin,) = yaml.safe_load(Path(folder, "recipe.yaml").read_text())["text"]["calibration"]
    assert (pin["hub"], pin["commit"]) == (CHATS.name, CHATS.revision)
