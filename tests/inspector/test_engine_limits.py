"""What was read of an engine is applied, and what was not is said."""

import json

import pytest

from quant_pipeline.engines.doubts import cache_doubts, unread_rules
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.engines.serving import anywhere, layout_for
from quant_pipeline.errors import Refusal
from quant_pipeline.inspector.checkpoint import check_checkpoint, status
from quant_pipeline.planning.feasibility import make_spec
from quant_pipeline.schema.findings import Served
from quant_pipeline.serving.selection import other_release_ran
from tests.inspector.helpers import caught, errors
from tests.preflight.rehearsal.helpers import config_only, request

LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}


@pytest.mark.parametrize(
    "engine", ["vllm@0.13.0", "vllm@9", "sglang@0.5", "trtllm@1.2.1", "transformers@4.57.0"]
)
def test_a_release_that_was_not_read_says_so(engine):
    caught(list(unread_rules(parse_engine(engine), LLAMA)), "engine-format", engine, "unchecked")


@pytest.mark.parametrize("engine", ["vllm", "vllm@0.35", "vllm@0.35.0+cu130", "trtllm@1.3.0rc15"])
def test_a_release_that_was_read_raises_no_doubt(engine):
    assert not list(unread_rules(parse_engine(engine), LLAMA))


@pytest.mark.parametrize("classes", [None, "LlamaForCausalLM"])
def test_a_config_that_lists_no_class_is_doubted_for_servers(classes):
    config = LLAMA | {"architectures": classes}
    doubts = list(unread_rules(parse_engine("vllm"), config))
    caught(doubts, "engine-architecture", "config.json", "unchecked")
    assert not list(unread_rules(parse_engine("transformers"), config))


def test_an_engine_that_read_the_files_resolves_only_its_own_doubts(healthy):
    def serve(stored, engine, *_):
        loaded = Served("scales-consumed", "info", "sglang", "It loaded.", "", "loaded")
        return [loaded] if engine.name == "sglang" else []

    folder = str(healthy("fp8", "vllm").folder)
    findings = check_checkpoint(folder, ["sglang@9", "vllm@9"], deep=True, serve=serve)
    assert [one.subject for one in findings if one.severity == "unchecked"] == ["vllm@9"]


def test_the_embedded_engine_vouches_for_no_other_release():
    assert list(other_release_ran(parse_engine("transformers@4.57.0")))
    assert not list(other_release_ran(parse_engine("transformers")))


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_an_architecture_that_was_not_read_says_so(checkpoint, engine):
    made = checkpoint("fp8", engine)
    assert status(made.check(engine)) == "passed"
    assert status(made.check(f"{engine}@0.13.0")) == "unchecked"
    with made.json() as config:
        config["architectures"] = ["NovelForCausalLM"]
    caught(made.check(engine), "engine-architecture", "NovelForCausalLM", "unchecked")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_sparse_attentions_indexer_is_left_alone(tmp_path, engine):
    folder = config_only(tmp_path, {"model_type": "deepseek_v32", "num_hidden_layers": 1})
    linears = make_spec(request(engine=engine), folder).linears
    assert {name.rpartition(".")[2] for name in linears if ".indexer." in name} == {"wq_b"}


def test_sglang_fails_on_mxfp8_in_compressed_tensors_layout(healthy):
    assert "no NVIDIA" in caught(healthy("mxfp8").check("sglang"), "engine-format", "").message
    with pytest.raises(Refusal, match=r"10\.0 and up"):
        layout_for("sglang", anywhere({"mxfp8"}, LLAMA), LLAMA, "h100")


@pytest.mark.parametrize("model", ["qwen3_moe", "mixtral"])
def test_sglang_drops_most_models_mxfp4_experts_and_cache_scales(healthy, model):
    made = healthy("mxfp4", "vllm", model)
    config = json.loads((made.folder / "config.json").read_text())
    caught(made.check("sglang"), "engine-architecture", "experts")
    with pytest.raises(Refusal, match="mxfp4 experts"):
        layout_for("sglang", anywhere({"mxfp4"}, config), config)
    assert layout_for(
        "sglang",
        anywhere({"mxfp4"}, {"model_type": "qwen3_5_moe", "num_experts": 8}),
        {"model_type": "qwen3_5_moe", "num_experts": 8},
    )
    caught(list(cache_doubts(parse_engine("sglang"), config)), "scales-consumed", "")
    assert not list(cache_doubts(parse_engine("sglang"), LLAMA))


@pytest.mark.parametrize(
    ("engine", "declared"),
    [
        ("vllm", {"quant_method": "fp_quant"}),
        ("vllm", {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}),
        ("sglang", {"quant_method": "modelopt", "quant_algo": "W8A8_SQ_PER_CHANNEL"}),
        ("trtllm", {"quant_method": "gptq"}),
    ],
)
def test_a_scheme_that_only_the_engine_knows_to_reject(checkpoint, engine, declared):
    made = checkpoint("fp8")
    with made.json() as config:
        config["quantization_config"] = declared
    caught(made.check(engine), "engine-format", "quantization_config")


def test_a_quantized_head_that_is_still_tied_is_reported(checkpoint):
    made = checkpoint("fp8", architecture="qwen2", layer=("lm_head=fp8",))
    findings = made.check("vllm", "transformers", source=True, deep=True)
    assert {finding.severity for finding in findings} == {"info"}
    with made.json() as config:
        config["tie_word_embeddings"] = True
    caught(made.check("vllm"), "scales-consumed", "lm_head")


def test_a_head_that_the_engine_builds_unquantized_is_reported(checkpoint):
    made = checkpoint("fp8", architecture="mixtral", layer=("lm_head=fp8",))
    assert (
        "drops its scale" in caught(made.check("sglang"), "engine-architecture", "lm_head").message
    )


@pytest.mark.parametrize("engine", ["vllm", "trtllm"])
def test_an_export_whose_head_is_not_the_plans_is_stopped(checkpoint, engine):
    made = checkpoint("nvfp4", engine, layer=("lm_head=fp8",))
    with made.tensors() as tensors:
        tensors["lm_head.weight_scale"] *= 2
    findings = made.asset_checks()["logits_match_plan"]
    caught(findings, "packed-values", "lm_head")
    caught(findings, "function-kept", "logits")


def test_w4a8_is_held_to_the_kernels_tiles_dtype_and_shared_scales(checkpoint):
    narrow = checkpoint("w4a8", "transformers", "qwen3_moe", (("dtype", "float16"),))
    findings = narrow.check("vllm")
    assert "multiples of 256" in caught(findings, "shard-groups", "experts").message
    caught(findings, "first-forward", "dtype")

    made = checkpoint("w4a8", "trtllm")
    with made.tensors() as tensors:
        tensors["model.layers.0.self_attn.k_proj.weight_scale_2"] *= 2
    caught(made.check("trtllm"), "fused-agree", "qkv_proj")


@pytest.mark.parametrize(
    ("format", "architecture", "engine", "fails"),
    [
        ("int4_awq", "qwen3_moe", "transformers", True),
        ("int4_awq", "qwen3_moe", "vllm", False),
        ("int4_awq", "llama", "transformers", False),
        ("w4a8", "llama", "vllm", True),
        ("w4a8", "llama", "sglang", True),
    ],
)
def test_zero_points_are_read_only_in_some_places(checkpoint, format, architecture, engine, fails):
    made = checkpoint(format, architecture=architecture)
    with made.json() as config:
        for group in config["quantization_config"]["config_groups"].values():
            group["weights"]["symmetric"] = False
    assert any("zero points" in one.message for one in errors(made.check(engine))) == fails


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
@pytest.mark.parametrize(("order", "fails"), [("group", True), (True, True), ("weight", False)])
def test_groups_in_activation_order(checkpoint, engine, order, fails):
    made = checkpoint("int4_awq")
    with made.json() as config:
        for group in config["quantization_config"]["config_groups"].values():
            group["weights"]["actorder"] = order
    assert any("act order" in one.message for one in errors(made.check(engine))) == fails
