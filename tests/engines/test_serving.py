from itertools import product

import pytest

from quant_pipeline.engines.engine import CONTRACTS, parse_engine
from quant_pipeline.engines.gpus import parse_gpu
from quant_pipeline.engines.serving import (
    anywhere,
    layout_for,
    refuse_unservable,
    required_exclusions,
    required_placeholders,
    wider_candidate,
)
from quant_pipeline.engines.sharding import count_obstacles, shard_obstacle
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS, SOURCE
from quant_pipeline.schema.deployment import Deployment
from quant_pipeline.schema.request import Request

EXPERTS = {"model_type": "qwen3_moe", "num_experts": 8}
QWEN3_5 = {"model_type": "qwen3_5", "text_config": {"model_type": "qwen3_5_text"}}


@pytest.mark.parametrize(
    ("engine", "format"), [one for one in product(CONTRACTS, FORMATS) if one != ("sglang", "w4a8")]
)
def test_the_engine_decides_the_layout(engine, format):
    modelopt = (engine == "trtllm") != (
        f"{engine} {format}" in ("sglang mxfp8", "trtllm fp8_block")
    )
    expected = "modelopt" if modelopt else "compressed-tensors"
    assert layout_for(engine, anywhere({format, SOURCE}, {}), {}) == expected


def test_modelopts_layout_where_only_that_works():
    assert layout_for("sglang", anywhere({"nvfp4"}, {}), {}, "h100") == "modelopt"
    assert layout_for("sglang", anywhere({"nvfp4"}, {}), {}, "b200") == "compressed-tensors"


@pytest.mark.parametrize(
    ("options", "config", "cause", "fix"),
    [
        ({"engine": ["trtllm"], "gpu": "h100"}, {}, "10.0 and up", "fp8, int4_awq"),
        ({"engine": ["trtllm"], "gpu": "b200", "format": "int4_awq"}, {}, "8.0 to 9.0", "vllm"),
        ({}, EXPERTS, "global scale", "vllm"),
        ({"engine": ["vllm", "sglang"], "rotate": 32}, {}, "transform_config", "--rotate"),
        ({"engine": ["vllm"], "rotate": 32, "tp": 2}, {}, "parallelism", "--rotate"),
        (
            {"engine": ["trtllm"], "gpu": "a100", "format": "int4_awq", "kv_cache": "fp8"},
            {},
            "FP8 KV cache",
            "--kv-cache",
        ),
        (
            {"engine": ["sglang"], "format": "fp8", "kv_cache": "fp8"},
            {"model_type": "qwen2"},
            "ignores this model's KV cache scales",
            "--kv-cache",
        ),
        ({"gpu": "voodoo"}, {}, "Unknown GPU", "h100"),
    ],
)
def test_refusals_name_the_cause_and_the_fix(options, config, cause, fix):
    request = Request(**{"model": "m", "revision": "0", "format": "nvfp4"} | options)
    with pytest.raises(Refusal) as refusal:
        refuse_unservable(request, config)
    assert cause in refusal.value.cause and fix in refusal.value.fix


def test_the_wider_candidate_is_one_that_every_engine_mixes():
    assert wider_candidate(CONTRACTS, "int4_awq", anywhere(["int4_awq"], {}), {}) == "fp8"
    assert wider_candidate(["trtllm"], "int4_awq", anywhere(["int4_awq"], {}), {}, "a100") == SOURCE
    assert wider_candidate(["vllm"], "mxfp4", anywhere(["mxfp4"], EXPERTS), EXPERTS) == "mxfp8"
    assert (
        wider_candidate(["vllm", "transformers"], "mxfp4", anywhere(["mxfp4"], EXPERTS), EXPERTS)
        == SOURCE
    )


def test_the_workaround_is_for_old_releases_and_qwen3_5_only():
    assert list(required_placeholders("trtllm@1.3.0rc15", QWEN3_5)) == ["weight_scale_2"]
    assert not required_placeholders("trtllm@1.3.0rc15", {"model_type": "llama"})
    for later in ("trtllm", "trtllm@1.3.0rc22", "trtllm@1.3.0"):
        assert not required_placeholders(later, QWEN3_5)
        assert list(required_exclusions(later, "int4_awq", QWEN3_5)) == ["*.linear_attn.in_proj_*"]


def test_names_as_users_type_them():
    assert str(parse_engine(" TensorRT-LLM@v1.3.0-RC15")) == "trtllm@1.3.0rc15"
    for text in ("h100", "NVIDIA H100 80GB HBM3", "9.0", "9", "sm_90a", "90"):
        assert parse_gpu(text) == 9.0
    assert [parse_gpu(text) for text in ("10", "sm100", "RTX4090", "RTX PRO 6000")] == [
        10,
        10,
        8.9,
        12,
    ]
    with pytest.raises(Refusal, match="not a version"):
        parse_engine("vllm@newest")


def test_division_among_ranks():
    assert shard_obstacle("mlp.down_proj", 128, 384, 128, 2)
    assert not shard_obstacle("mlp.down_proj", 128, 384, 64, 2)
    assert not shard_obstacle("mlp.up_proj", 384, 128, 128, 2)
    assert shard_obstacle("mlp.up_proj", 385, 128, 128, 2)
    heads = {"num_attention_heads": 24, "num_key_value_heads": 6}
    assert [list(count_obstacles(heads, Deployment(tp))) for tp in (3, 4, 12)] == [
        [],
        ["num_key_value_heads"],
        [],
    ]
