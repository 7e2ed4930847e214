"""The table that is generated from vLLM's classes, at work in recipes and checks."""

import json

import pytest

from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.checkpoint.names import FUSIONS, fused_groups
from quant_pipeline.engines import model_classes
from quant_pipeline.engines.doubts import unread_rules
from quant_pipeline.engines.engine import Engine
from quant_pipeline.engines.model_classes import TABLE, ModelClass, vllm_class
from quant_pipeline.models.skeleton import build_skeleton
from quant_pipeline.planning.feasibility import make_spec
from tests.inspector.helpers import caught, errors
from tests.preflight.rehearsal.helpers import request
from tests.tiny_models import ARCHITECTURES, example_config

VLLM = Engine("vllm")


def recipe_linears(model, folder, engine="vllm"):
    example_config(model).save_pretrained(folder)
    return make_spec(request("fp8", engine=engine), folder).linears


def test_calibration_knows_every_group_in_the_table():
    table = json.loads(TABLE.read_text())
    assert table["version"] == VLLM.contract.version
    models = {row.models.replace("*", "") for row in FUSIONS}
    unknown = {
        (row["architectures"][0], whole)
        for row in table["classes"]
        for whole, members in row.get("fused", {}).items()
        if any(path.endswith(whole) for path in row.get("quantizable", ()))
        and not any(
            len({*fused_groups((f"a.{member}" for member in members), model).values()}) == 1
            for model in models
        )
    }
    # A speech model, whose table lists two spellings of each member.
    assert {name for name, _ in unknown} == {"CohereAsrForConditionalGeneration"}


@pytest.mark.parametrize("model", sorted({*ARCHITECTURES} - {"llama", "qwen2"}))
def test_the_table_leaves_nothing_of_the_models_that_were_read(tmp_path, model):
    linears, built = recipe_linears(model, tmp_path), vllm_class(read_config(tmp_path))
    assert linears == recipe_linears(model, tmp_path, "transformers")
    assert {built.place(name) for name in linears} <= {*built.quantizable}


@pytest.mark.parametrize(
    ("model", "left"),
    [
        ("afmoe", set()),  # Its `router.gate` is a router, which no engine gets quantized.
        ("deepseek_v32", {"wk", "weights_proj"}),
        ("deepseek_v4", {"wkv", "wgate", "weights_proj"}),
        ("glm4_moe", set()),
    ],
)
def test_the_recipe_leaves_what_the_class_builds_unquantized(tmp_path, model, left):
    linears = recipe_linears(model, tmp_path)
    others = {*recipe_linears(model, tmp_path, "transformers")} - {*linears}
    assert {name.rpartition(".")[2] for name in others} == left
    named = {"architectures": [type(build_skeleton(tmp_path)).__name__]}
    assert not list(unread_rules(VLLM, read_config(tmp_path) | named, linears))


@pytest.mark.parametrize(
    ("name", "linear", "reason"),
    [
        ("Phi3ForCausalLM", "mlp.down_proj", "transformers' class"),
        ("NovelForCausalLM", "mlp.down_proj", "no such class"),
        ("Gemma2ForCausalLM", "mlp.novel_proj", "mlp.novel_proj"),
        ("MiMoV2FlashForCausalLM", "self_attn.o_proj", "self_attn.o_proj"),
    ],
)
def test_what_the_table_could_not_learn_is_unread(name, linear, reason):
    (finding,) = unread_rules(VLLM, {"architectures": [name]}, [f"model.layers.0.{linear}"])
    assert finding.severity == "unchecked" and reason in finding.message


def test_a_wrapper_takes_the_class_of_its_text_model():
    config = {"architectures": ["LlavaForConditionalGeneration"]}
    assert vllm_class(config).unread
    built = vllm_class(config | {"text_config": {"model_type": "mistral"}})
    assert built.place("language_model.model.layers.3.mlp.up_proj") == "mlp.gate_up_proj"


def test_check_follows_the_class(checkpoint, monkeypatch):
    made = checkpoint("nvfp4")
    with made.tensors() as tensors:
        tensors["model.layers.0.mlp.down_proj.weight_global_scale"] *= 1.5
    assert not errors(made.check("vllm"))
    built = ModelClass(["mlp.both"], ["self_attn.o_proj"], fused={"both": ["up_proj", "down_proj"]})
    monkeypatch.setattr(model_classes, "_classes", lambda: {"LlamaForCausalLM": built})
    findings = made.check("vllm")
    caught(findings, "engine-architecture", "layers.0.self_attn.o_proj")
    assert "up_proj" in caught(findings, "fused-agree", "layers.0.mlp").message


@pytest.mark.parametrize(("architecture", "fails"), [("llama", False), ("qwen3_5", True)])
def test_quantized_embeddings_need_a_class_that_takes_them(checkpoint, architecture, fails):
    made = checkpoint("fp8", architecture=architecture)
    with made.tensors() as tensors:
        tensors["model.embed_tokens.weight_scale"] = tensors["model.norm.weight"][:1].abs()
    assert any("embeddings unquantized" in one.message for one in made.check("vllm")) == fails
