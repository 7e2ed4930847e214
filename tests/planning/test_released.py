"""What becomes of the layers that a recipe leaves alone, at the dimensions of published models."""

import pytest

from quant_pipeline.errors import Refusal
from quant_pipeline.planning.feasibility import assess
from quant_pipeline.preflight.estimates import estimate
from tests.preflight.rehearsal.helpers import config_only, request
from tests.released_models import BLOCK_FP8

DEEPSEEK = {
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
}
GPT_OSS = {"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 8}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
INT4_EXPERTS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.\w+_proj"],
}
ONLY_EXPERTS = ["*=none", "experts=nvfp4"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    configs = {
        "fp8": (DEEPSEEK, BLOCK_FP8),
        "mtp": (DEEPSEEK | {"num_nextn_predict_layers": 1}, BLOCK_FP8),
        "bf16": (DEEPSEEK, None),
        "int4": (DEEPSEEK, INT4_EXPERTS),
        "256 experts": (DEEPSEEK | {"n_routed_experts": 256}, BLOCK_FP8),
        "gpt-oss": (GPT_OSS, {"quant_method": "mxfp4"}),
        "gpt-oss in bf16": (GPT_OSS, None),
    }
    return {
        name: config_only(tmp_path_factory.mktemp("model"), config, quantization_config=declared)
        for name, (config, declared) in configs.items()
    }


def planned(folder, format, engine="vllm", **options):
    """The format of each kind of linear layer but the router, and the whole outcome."""
    outcome = assess(request(format, engine=engine.split(), **options), folder)
    fates = {
        row["name"].split(".", 3)[3]: "16 bits" if row["left"] else row["pinned"] or format
        for row in outcome.facts["layers"]
        if row["left"] != "router"
    }
    return fates, outcome


def warnings(outcome):
    return " ".join(f.message for f in outcome.findings if f.severity == "warning")


def test_the_rest_stays_in_block_fp8_and_is_counted_so(models):
    fates, outcome = planned(models["fp8"], "nvfp4", layer=ONLY_EXPERTS, tp=8)
    assert {fates[name] for name in fates if ".experts." not in name} == {"fp8_block"}
    assert fates["mlp.experts.*.down_proj"] == "nvfp4" and not warnings(outcome)

    inflated, plain = planned(models["fp8"], "nvfp4", layer=ONLY_EXPERTS, dequantize=True)
    assert {*inflated.values()} == {"16 bits", "nvfp4"} and not warnings(plain)
    rows = [row for row in outcome.facts["layers"] if row.get("as_released") == "--layer *=none"]
    weights = sum(row["count"] * row["shape"][0] * row["shape"][1] for row in rows)
    sizes = [estimate(request(), one.facts).bytes for one in (outcome, plain)]
    assert sizes[1] - sizes[0] == pytest.approx(weights, rel=1e-3)


def test_the_mtp_layer_stays_as_released_where_the_engine_loads_that(models):
    _, outcome = planned(models["mtp"], "nvfp4", layer=["mtp.o_proj=fp8"])
    formats = outcome.facts["recipe"]["mtp"]
    assert formats.pop("self_attn.o_proj") == "fp8" and formats["mlp.experts"] == "fp8_block"
    assert {*formats.values()} == {"fp8_block"} and not warnings(outcome)

    _, outcome = planned(models["mtp"], "nvfp4", "trtllm")
    assert "mtp" not in outcome.facts["recipe"] and "written dequantized" in warnings(outcome)


def test_an_unquantized_source_has_nothing_to_keep(models):
    fates, _ = planned(models["bf16"], "nvfp4", layer=ONLY_EXPERTS)
    assert {*fates.values()} == {"16 bits", "nvfp4"}


def test_the_sources_own_exclusions_and_group_size_hold(models):
    fates, outcome = planned(models["int4"], "fp8_dynamic", exclude=["experts", "o_proj"])
    assert (fates["mlp.experts.*.up_proj"], fates["self_attn.o_proj"]) == ("int4_awq", "16 bits")
    assert outcome.facts["recipe"]["int4_group"] == 32 and not warnings(outcome)


def test_a_budget_counts_the_kept_layers_in_8_bits(models):
    options = {"layer": ["attention=none"], "bits": 6.0}
    assert planned(models["fp8"], "nvfp4", **options)[0]["self_attn.o_proj"] == "fp8_block"
    with pytest.raises(Refusal, match="impossible"):
        planned(models["fp8"], "nvfp4", dequantize=True, **options)


@pytest.mark.parametrize(
    ("model", "options", "dequantized", "kept"),
    [
        # 32 ranks would cut the shared expert's 2,048 channels inside a block.
        ("fp8", {"tp": 32}, "mlp.shared_experts.down_proj", "self_attn.o_proj"),
        # SGLang would load the shared expert as one more routed expert.
        ("256 experts", {"engine": "sglang"}, "mlp.shared_experts.up_proj", "self_attn.o_proj"),
        ("fp8", {"engine": "trtllm"}, "self_attn.kv_b_proj", "self_attn.o_proj"),
    ],
)
def test_only_what_the_deployment_cannot_serve_is_dequantized(
    models, model, options, dequantized, kept
):
    fates, outcome = planned(models[model], "nvfp4", layer=ONLY_EXPERTS, **options)
    assert (fates[dequantized], fates[kept]) == ("16 bits", "fp8_block")
    assert "written dequantized" in warnings(outcome)


@pytest.mark.parametrize("model", ["fp8", "bf16"])
def test_trtllm_gets_block_fp8_experts_in_deepseeks_own_layout(models, model):
    fates, outcome = planned(models[model], "fp8_block", "trtllm vllm", gpu="h100")
    assert outcome.facts["layouts"] == {"trtllm": "fp8", "vllm": "fp8"}
    assert {*fates.values()} == {"fp8_block"}
    with pytest.raises(Refusal, match="holds no KV cache scales"):
        planned(models[model], "fp8_block", "trtllm", kv_cache="fp8")


@pytest.mark.parametrize(
    ("model", "format"), [("gpt-oss", "mxfp4"), ("gpt-oss", "nvfp4"), ("gpt-oss in bf16", "mxfp4")]
)
def test_gpt_oss_has_its_experts_in_4_bits(models, model, format):
    # Eight ranks cut 2,880 channels inside a block, and the engines pad.
    fates, outcome = planned(models[model], format, "vllm sglang trtllm", tp=8, gpu="h100")
    assert {*outcome.facts["layouts"].values()} == {"mxfp4"}
    assert fates == {name: "mxfp4a16" if "experts" in name else "16 bits" for name in fates}
    assert bool(warnings(outcome)) == (format != "mxfp4")


@pytest.mark.parametrize(
    ("model", "format", "options"),
    [
        ("gpt-oss", "fp8", {}),
        ("gpt-oss in bf16", "nvfp4", {}),
        ("gpt-oss in bf16", "mxfp4", {"layer": ["first:1=none"]}),
        ("gpt-oss", "mxfp4", {"bits": 5.0}),
    ],
)
def test_gpt_oss_is_told_what_works(models, model, format, options):
    with pytest.raises(Refusal) as refusal:
        planned(models[model], format, **options)
    assert refusal.value.fix.startswith("Use ")
