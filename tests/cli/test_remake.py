import shutil
from pathlib import Path

import pytest
import yaml

from quant_pipeline.checkpoint.source_files import refuse_unusable_files
from quant_pipeline.errors import Refusal
from tests.assets.conftest import model as model
from tests.assets.conftest import quick as quick
from tests.assets.conftest import text as text
from tests.assets.helpers import as_flags, invoke, json_lines
from tests.tiny_models import build_tiny_model

pytestmark = pytest.mark.usefixtures("light_runs")


def made(*words):
    done = invoke(*words, "--json")
    assert done.exit_code == 0, done.stderr
    return json_lines(done.stdout)


@pytest.fixture(scope="module")
def first(model, quick):
    (result,) = made("run", model, "--format", "int4_awq", *as_flags(quick | {"method": "max"}))
    return Path(result["checkpoints"]["compressed-tensors"])


def test_an_empty_home_makes_the_same_weights(first, model, text, tmp_path, monkeypatch):
    recipe = (first / "recipe.yaml").read_text()
    assert str(model.parent) not in recipe and yaml.safe_load(recipe)["options"]["samples"] == 8
    assert yaml.safe_load(recipe)["options"]["fold"] is True
    monkeypatch.setenv("QUANT_PIPELINE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    shutil.copy(text, tmp_path)
    shutil.copytree(model, tmp_path / model.name)

    (again,) = made("run", "--recipe", first / "recipe.yaml")

    assert not again["reused"] and "recipe-differs" not in str(again["findings"])
    weights = Path(again["checkpoints"]["compressed-tensors"], "model.safetensors")
    assert weights.read_bytes() == (first / weights.name).read_bytes()


def test_other_text_or_another_model_is_refused(first, model, text, tmp_path, monkeypatch):
    def refusal(*words):
        done = invoke("run", "--recipe", first, *words)
        assert done.exit_code == 2
        return done.stderr

    monkeypatch.chdir(tmp_path)
    assert "with --calibration" in refusal(model)
    (tmp_path / text.name).write_text('{"text": "Other."}')
    assert "has changed" in refusal(model)
    assert "as MODEL" in refusal("--calibration", text)
    other = build_tiny_model("llama", tmp_path / "other", seed=1)
    assert "other files" in refusal(other, "--calibration", text)


@pytest.mark.parametrize(
    "option, said",
    [({"trust_remote_code": True}, "if you trust it"), ({"output": "hf://a/b"}, "no recipe holds")],
)
def test_a_recipe_runs_no_code_and_sends_nothing(first, tmp_path, option, said):
    recipe = yaml.safe_load((first / "recipe.yaml").read_text())
    recipe["options"] |= option
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    assert said in invoke("run", "--recipe", tmp_path).stderr


def test_a_url_or_a_whole_release_gets_the_right_fix(first):
    assert "Download it" in invoke("run", "--recipe", "s3://bucket/recipe.yaml").stderr
    assert "the model: compressed-tensors" in invoke("check", first.parent).stderr
    with pytest.raises(Refusal, match="has no config"):
        refuse_unusable_files("s3://b/x", ["a/config.json", "a/model.safetensors"])


def test_a_trial_moves_no_pointer_and_is_compared(first, model, quick):
    (trial,) = made("run", model, "--format", "int4_awq", *as_flags(quick), "--trial")
    assert trial["trial"] and trial["checkpoints"]
    (published,) = made("compare", model)
    assert published["checkpoints"] == {"compressed-tensors": str(first)}
    entries = made("compare", model, "--all")
    assert [(one["options"], one["published"]) for one in entries] == [
        ({"method": "max"}, True),
        ({"method": "rtn"}, False),
    ]
    assert "Published" in invoke("compare", model, "--all").stdout
