"""The `fold` option, and what requests and recipes that were stored without it mean."""

import json
from types import SimpleNamespace

import click
import pytest
import yaml

from quant_pipeline.cli.options import run_options
from quant_pipeline.cli.remake import differences, recipe_request
from quant_pipeline.formats import FORMATS
from quant_pipeline.hub.fetch import ModelRef
from quant_pipeline.release.recipe_file import RecipeFile
from quant_pipeline.schema.request import Options, Request
from quant_pipeline.schema.spec import QuantSpec
from quant_pipeline.store.chain import Chain
from quant_pipeline.watch.entries import Watchlist
from quant_pipeline.watch.targets import Target, _satisfies

MODEL = {"model": "org/model", "revision": "a" * 40}
# A format, a method and another format for one layer; whether that changed any basis; and the
# value of `fold` that makes the same weights.
FORMER = [
    ("nvfp4", "best", None, True, True),
    ("mxfp4", "max", None, True, True),
    ("int4_awq", "rtn", None, True, True),
    ("w4a8", "gptq", None, True, True),
    ("nvfp4", "gptq", None, False, False),
    ("fp8", "gptq", "nvfp4", False, False),
    ("fp8_dynamic", "best", None, True, None),
    ("nvfp4", "best", "fp8", True, None),
    ("nvfp4", "gptq", "int4_awq", True, None),
]


def test_only_int4_awq_is_folded_by_default():
    assert [name for name in FORMATS if Request(**MODEL, format=name).fold] == ["int4_awq"]
    assert not Request(**MODEL, format="nvfp4", layer=["mlp=int4_awq"]).fold


@pytest.mark.parametrize(
    "words, typed", [([], {}), (["--fold"], {"fold": True}), (["--no-fold"], {"fold": False})]
)
def test_the_command_line_tells_no_fold_from_neither(words, typed):
    seen = []
    click.command("run")(run_options(seen.append))(["model", *words], standalone_mode=False)
    assert seen[0].options == typed


@pytest.mark.parametrize("format, method, pin, was_folded, equivalent", FORMER)
def test_a_stored_calibration_is_reused_only_for_the_same_weights(
    format, method, pin, was_folded, equivalent
):
    fields = {"format": format, "method": method, "linears": ("a", "b"), "wider": None}
    fields |= {"int4_group": 128, "rotate": None, "kv_cache": False}
    fields |= {"pinned": {"a": pin}} if pin else {}
    assert QuantSpec.from_json(fields).fold == was_folded
    for fold in (False, True):
        recipe = QuantSpec(**fields, fold=fold)
        assert (recipe.as_json() == fields) == (fold == equivalent)
        assert QuantSpec.from_json(recipe.as_json()) == recipe


@pytest.mark.parametrize("format, method, pin, was_folded, equivalent", FORMER)
def test_a_stored_request_says_what_it_was(format, method, pin, was_folded, equivalent):
    request = MODEL | {"format": format, "method": method, "layer": [f"mlp={pin}"] if pin else []}
    chain = Chain.from_json({"request": request, "content": "", "keys": {}})
    assert chain.request.fold == was_folded
    assert not Request.from_stored(request | {"fold": False}).fold


def test_w4a8_was_not_folded_if_it_was_rounded_without_text():
    request = MODEL | {"format": "w4a8", "method": "rtn", "engine": ["vllm"]}
    assert not Request.from_stored(request).fold
    for needs_text in ({"engine": ["trtllm"]}, {"kv_cache": "fp8"}, {"layer": ["lm_head=fp8"]}):
        assert Request.from_stored(request | needs_text).fold
    stored = QuantSpec("w4a8", "rtn", ("a",), data_free=True).as_json()
    assert "fold" not in stored and not QuantSpec.from_json(stored).fold


@pytest.mark.parametrize("format, method, pin, was_folded, equivalent", FORMER)
def test_a_recipe_file_without_fold_is_remade_or_warned_of(
    tmp_path, monkeypatch, format, method, pin, was_folded, equivalent
):
    model = ModelRef(*MODEL.values())
    monkeypatch.setattr("quant_pipeline.cli.remake.resolve_model", lambda name: model)
    recipe = RecipeFile(
        **MODEL,
        recipe_version=1,
        kept_in="hub",
        format=format,
        options={"method": method, "layer": [f"mlp={pin}"] * bool(pin), "samples": 8, "length": 64},
        text={"digest": "", "calibration": ["self"], "evaluation": None},
        made_on="1 x cpu",
        libraries={},
    )
    _, options = recipe_request(recipe, tmp_path, None, {"device": "cpu"}, Watchlist())
    assert options.fold == (was_folded and format != "fp8_dynamic")
    assert bool([*differences(recipe, model, None)]) == (equivalent is None)
    assert recipe_request(recipe, tmp_path, None, {"fold": False}, Watchlist())[1].fold is False


@pytest.mark.parametrize(
    "experts, method, fold, warned",
    [
        (8, "gptq", None, ["routed experts"]),
        (0, "gptq", None, []),
        (0, "max", None, ["--method max"]),
        (8, "max", False, []),
    ],
)
def test_a_former_recipe_that_now_sums_in_another_order_is_warned_of(
    tmp_path, experts, method, fold, warned
):
    recipe = RecipeFile(
        **MODEL,
        recipe_version=1,
        kept_in="hub",
        format="int4_awq",
        options={"method": method, "fold": fold},
        text={"digest": "", "calibration": ["self"], "evaluation": None},
        made_on="1 x cpu",
        libraries={},
    )
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe.model_dump()))
    config = {"model_type": "qwen3_moe", "num_experts": experts}
    (tmp_path / "config.json").write_text(json.dumps(config))
    findings = differences(recipe, ModelRef(*MODEL.values()), str(tmp_path))
    assert [finding.subject for finding in findings] == warned


@pytest.mark.parametrize(
    "format, stored, listed, serves",
    [
        ("nvfp4", {}, None, False),
        ("nvfp4", {}, True, True),
        ("nvfp4", {"fold": False}, None, True),
        ("fp8", {}, None, False),
        ("int4_awq", {}, None, True),
        ("int4_awq", {"fold": True}, False, False),
    ],
)
def test_a_watched_model_is_made_again_if_its_fold_differs(format, stored, listed, serves):
    release = SimpleNamespace(request=MODEL | {"format": format} | stored, content="files")
    target = Target(MODEL["model"], format, MODEL["revision"], "files", Options(fold=listed), "")
    assert _satisfies(release, target) == serves
