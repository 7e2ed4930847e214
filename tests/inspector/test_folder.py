"""The files around the weights: those that a checkpoint needs, and those that would mislead."""

import json
import shutil
from dataclasses import replace

import pytest

from quant_pipeline.errors import Refusal
from tests.inspector.helpers import caught, errors
from tests.tiny_models import build_tiny_model

GENERATION = "generation_config.json"


@pytest.fixture
def made(checkpoint, tmp_path):
    """A checkpoint whose source may be edited too."""
    made = checkpoint("fp8")
    return replace(made, source=shutil.copytree(made.source, tmp_path / "source"))


@pytest.mark.parametrize(
    ("before", "after", "is_error"),
    [
        ({"eos_token_id": [2, 7]}, None, True),
        ({"eos_token_id": [2, 7]}, {"eos_token_id": 2}, True),
        ({"eos_token_id": 2}, {"do_sample": True}, True),
        ({"stop_strings": "User:"}, {}, True),
        (None, {"eos_token_id": 7}, True),
        ({"eos_token_id": 2}, {"eos_token_id": [7, 2]}, False),
        ({"do_sample": True}, None, False),
    ],
)
def test_a_lost_stop_token_is_an_error(made, before, after, is_error):
    for folder, settings in ((made.source, before), (made.folder, after)):
        (folder / GENERATION).unlink()
        if settings is not None:
            (folder / GENERATION).write_text(json.dumps(settings))
    findings = made.check(source=True)
    caught(findings, "tokenizer-kept", GENERATION, "error" if is_error else "warning")
    assert bool(errors(findings)) == is_error


@pytest.fixture(scope="module")
def older(tmp_path_factory):
    return build_tiny_model("llama", tmp_path_factory.mktemp("older"), sharded=True, seed=1)


@pytest.mark.parametrize("left", ["model-*", "*.index.json", "model*"])
def test_an_earlier_saves_files(made, older, left):
    healthy = made.check("vllm", source=True)
    for file in older.glob(left):
        shutil.copy(file, made.source)
    assert made.check("vllm", source=True) == healthy
    for file in older.glob(left):
        shutil.copy(file, made.folder)
    assert not errors(made.check("transformers", source=True))
    caught(made.check("transformers"), "weights-kept", "safetensors", "warning")
    caught(made.check("vllm"), "weights-kept", "safetensors")


def test_weights_that_transformers_would_not_find(made):
    (made.folder / "model.safetensors").rename(made.folder / "weights.safetensors")
    caught(made.check("transformers"), "weights-kept", "index.json")
    assert not errors(made.check("vllm"))


def test_an_adapter(made):
    (made.folder / "adapter_config.json").write_text("{}")
    caught(made.check(), "config-kept", "adapter_config.json")
    (made.source / "adapter_config.json").write_text("{}")
    with pytest.raises(Refusal, match="merge_and_unload"):
        made.check(source=True)


def test_mistrals_own_config(made):
    (made.folder / "params.json").write_text('{"dim": 128}')
    caught(made.check(), "config-kept", "params.json", "warning")


def test_parts_that_are_lost_or_altered(made):
    steps = [{"path": "1_Pooling"}, {"path": "2_Normalize", "type": "models.Normalize"}]
    for folder in (made.source, made.folder):
        (folder / "modules.json").write_text(json.dumps(steps))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    assert not [one for one in made.check(source=True) if one.rule == "tokenizer-kept"]
    with made.json("1_Pooling/config.json") as pooling:
        pooling["pooling_mode_lasttoken"] = False
    caught(made.check(source=True), "tokenizer-kept", "1_Pooling/config.json")
    shutil.rmtree(made.folder / "1_Pooling")
    caught(made.check(source=True), "tokenizer-kept", "1_Pooling/config.json")
    caught(made.check(), "tokenizer-kept", "1_Pooling", "warning")
    (made.folder / "modules.json").unlink()
    caught(made.check(source=True), "tokenizer-kept", "modules.json")
