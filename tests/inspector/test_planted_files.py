"""Faults that headers, small files and scales give away."""

import pytest
import torch

from tests.inspector.helpers import caught, errors

plants = pytest.mark.plants
LAYER = "model.layers.1"
BOTH_LAYOUTS = pytest.mark.parametrize("engine", ["vllm", "trtllm"])


@plants("engine-format")
def test_vllm_does_not_read_modelopts_awq(healthy):
    made = healthy("int4_awq", "trtllm")
    assert not errors(made.check("trtllm"))
    assert "vLLM 0.35.0" in caught(made.check("vllm"), "engine-format", "W4A16_AWQ").message


@plants("engine-format")
def test_the_gpu_decides_too(healthy):
    made = healthy("nvfp4", "trtllm")
    assert "10.0" in caught(made.check("trtllm", gpu="h100"), "engine-format", "NVFP4").message
    assert not errors(made.check("trtllm", gpu="b200"))
    caught(made.check("vllm", gpu="h100"), "engine-format", "nvfp4", "info")


@plants("engine-architecture")
def test_transformers_misreads_nvfp4_experts(healthy):
    made = healthy("nvfp4", "vllm", "qwen3_moe")
    assert not errors(made.check("vllm"))
    caught(made.check("transformers"), "engine-architecture", "mlp.experts")


@plants("engine-architecture")
def test_trtllm_needs_its_own_name_for_an_excluded_mlp(checkpoint):
    made = checkpoint("fp8", "trtllm", "qwen3_5", exclude=("*.1.mlp.down_proj",))
    assert not errors(made.check("trtllm"))
    made.exclude(lambda names: [name for name in names if ".mlp.mlp." not in name])
    assert "mlp.mlp" in caught(made.check("trtllm"), "engine-architecture", "down_proj").message


@plants("shard-groups")
def test_a_group_straddles_two_ranks(healthy):
    made = healthy("int4_awq", model=(("intermediate_size", 384),))
    assert not errors(made.check("vllm"))
    assert "384" in caught(made.check("vllm", tp=2), "shard-groups", "down_proj").message
    caught(made.check("vllm", tp=3), "shard-groups", "num_attention_heads")


@plants("layers-quantized")
def test_experts_left_as_one_stacked_tensor(checkpoint):
    made = checkpoint("fp8", "trtllm", "qwen3_moe")
    with made.tensors() as tensors:
        for name in [name for name in tensors if f"{LAYER}.mlp.experts." in name]:
            del tensors[name]
        tensors[f"{LAYER}.mlp.experts.gate_up_proj"] = torch.ones(4, 256, 128).bfloat16()
        tensors[f"{LAYER}.mlp.experts.down_proj"] = torch.ones(4, 128, 128).bfloat16()
    caught(made.check(), "layers-quantized", "experts.gate_up_proj")
    caught(made.asset_checks()["files_meet_contract"], "layers-quantized", "experts")


@plants("expert-coverage")
@pytest.mark.parametrize("scale", [None, 0.0])
def test_an_expert_that_no_token_reached(checkpoint, scale):
    made, name = checkpoint("fp8", "trtllm", "qwen3_moe"), f"{LAYER}.mlp.experts.2.up_proj"
    with made.tensors() as tensors:
        del tensors[f"{name}.input_scale"]
        if scale is not None:
            tensors[f"{name}.input_scale"] = torch.tensor(scale)
    caught(made.check(), "expert-coverage", name)


def test_an_expert_with_a_default_scale_is_reported(checkpoint):
    made, name = checkpoint("fp8", "trtllm", "qwen3_moe"), f"{LAYER}.mlp.experts.2.up_proj"
    with made.tensors() as tensors:
        tensors[f"{name}.input_scale"].fill_(1)
    caught(made.check(), "expert-coverage", name, "warning")


@plants("scales-finite")
@BOTH_LAYOUTS
@pytest.mark.parametrize(
    ("format", "value"),
    [("fp8", torch.nan), ("fp8", -1), ("int4_awq", torch.inf), ("nvfp4", 0), ("mxfp4", 255)],
)
def test_a_bad_scale(checkpoint, engine, format, value):
    made, name = checkpoint(format, engine), f"{LAYER}.mlp.down_proj.weight_scale"
    with made.tensors() as tensors:
        tensors[name].view(-1)[0] = value
    caught(made.check(), "scales-finite", name)


def test_a_block_of_zeros_may_have_a_zero_scale(checkpoint):
    made, name = checkpoint("nvfp4"), f"{LAYER}.mlp.down_proj"
    with made.tensors() as tensors:
        tensors[f"{name}.weight_scale"][3, 1] = 0
        tensors[f"{name}.weight_packed"][3, 8:16] = 0
    assert not made.check()


@plants("fused-agree")
@pytest.mark.parametrize(
    ("engine", "scale"), [("vllm", "weight_global_scale"), ("trtllm", "weight_scale_2")]
)
def test_fused_members_with_their_own_global_scales(checkpoint, engine, scale):
    made = checkpoint("nvfp4", engine)
    with made.tensors() as tensors:
        tensors[f"{LAYER}.self_attn.k_proj.{scale}"] *= 4
    assert "k_proj" in caught(made.check(engine), "fused-agree", "qkv_proj").message


@plants("fused-agree")
def test_a_fused_member_left_unquantized(checkpoint):
    made, name = checkpoint("fp8"), f"{LAYER}.mlp.up_proj"
    with made.tensors() as tensors:
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"].bfloat16()
        del tensors[f"{name}.weight_scale"], tensors[f"{name}.input_scale"]
    made.exclude(lambda names: [*names, name])
    caught(made.check("vllm"), "fused-agree", "gate_up_proj")
    assert not errors(made.check("transformers"))


@plants("exclusions-match")
def test_an_unlisted_router(checkpoint):
    made = checkpoint("fp8", "trtllm", "qwen3_moe")
    made.exclude(lambda names: [name for name in names if not name.endswith("gate")])
    caught(made.check("vllm"), "exclusions-match", "mlp.gate")


@plants("exclusions-match")
def test_each_engine_matches_in_its_own_way(checkpoint):
    made = checkpoint("fp8", "trtllm")
    made.exclude(lambda names: [*names, "mlp.gate"])
    assert "'mlp.gate'" in caught(made.check("vllm"), "exclusions-match", "gate_proj").message
    assert not errors(made.check("trtllm", "sglang"))


@plants("exclusions-match")
def test_compressed_tensors_takes_no_globs(checkpoint):
    made = checkpoint("fp8", architecture="qwen2")
    made.exclude(lambda _: ["*lm_head*"])
    caught(made.check("transformers"), "exclusions-match", "lm_head")


@plants("tensor-names")
def test_a_doubled_prefix(checkpoint):
    made = checkpoint("fp8", architecture="qwen3_5_multimodal")
    with made.tensors() as tensors:
        for name in list(tensors):
            tensors[name.replace("language_model.", "language_model." * 2)] = tensors.pop(name)
    caught(made.check(), "tensor-names", "language_model.language_model")
    caught(made.asset_checks()["nothing_is_lost"], "tensor-names", "language_model")


@plants("tensor-names")
def test_a_prefix_that_only_the_source_shows_to_be_wrong(checkpoint):
    made = checkpoint("fp8")
    with made.tensors() as tensors:
        tensors["decoder.norm.weight"] = tensors.pop("model.norm.weight")
    assert "model.norm" in caught(made.check(source=True), "tensor-names", "decoder.norm").message


@plants("tensor-names")
@pytest.mark.parametrize(
    ("old", "new"), [("model.", "model.language_model."), ("model.layers", "decoder.layers")]
)
def test_a_prefix_that_the_architecture_does_not_have(checkpoint, old, new):
    made = checkpoint("fp8")
    with made.tensors() as tensors:
        for name in list(tensors):
            tensors[name.replace(old, new)] = tensors.pop(name)
    caught(made.check("vllm", source=True), "tensor-names", new)
    caught(made.check("vllm"), "tensor-names", new)


@plants("weights-kept")
def test_prediction_weights_dropped(checkpoint):
    made = checkpoint("fp8", architecture="qwen3_5_multimodal")
    with made.tensors() as tensors:
        del tensors["mtp.fc.weight"]
    caught(made.check(source=True), "weights-kept", "mtp.fc.weight")
    caught(made.asset_checks()["nothing_is_lost"], "weights-kept", "mtp.fc.weight")


@plants("weights-kept")
@pytest.mark.parametrize(
    "lost",
    [
        f"{LAYER}.self_attn.o_proj.weight",
        f"{LAYER}.self_attn.o_proj",
        f"{LAYER}.mlp.experts.3",
        f"{LAYER}.input_layernorm",
        LAYER,
        "lm_head",
        "model.norm",
    ],
)
def test_lost_weights_show_without_the_source(checkpoint, lost):
    made = checkpoint("fp8", "trtllm", "qwen3_moe")
    with made.tensors() as tensors:
        for name in [name for name in tensors if f"{name}.".startswith(f"{lost}.")]:
            del tensors[name]
    caught(made.check(), "weights-kept", lost.removeprefix("model."))


@plants("tensors-match-scheme")
@pytest.mark.parametrize("stray", ["mlp.up_proj.act_max", "mlp.up_proj.input_quantizer._amax"])
def test_an_observers_statistic_left_in(checkpoint, stray):
    made = checkpoint("mxfp4")
    with made.tensors() as tensors:
        tensors[f"{LAYER}.{stray}"] = torch.ones(1)
    caught(made.check(), "tensors-match-scheme", stray)


@plants("tensors-match-scheme")
@pytest.mark.parametrize(
    ("format", "change", "subject"),
    [
        ("mxfp4", {"scale_dtype": "torch.float8_e4m3fn"}, "config_groups"),
        ("int4_awq", {"group_size": 64}, "weight_scale"),
        ("int4_awq", {"symmetric": False}, "weight_zero_point"),
    ],
)
def test_a_config_that_misdescribes_the_tensors(checkpoint, format, change, subject):
    made = checkpoint(format)
    with made.json() as config:
        for group in config["quantization_config"]["config_groups"].values():
            group["weights"] |= change
    caught(made.check(deep=True), "tensors-match-scheme", subject)


@plants("tensors-match-scheme")
def test_modelopts_two_configs_disagree(checkpoint):
    made = checkpoint("fp8", "trtllm")
    with made.json() as config:
        config["quantization_config"]["ignore"] = []
    caught(made.check(), "tensors-match-scheme", "exclude_modules")


@plants("tokenizer-kept")
def test_a_tokenizer_saved_with_truncation_on(checkpoint):
    made = checkpoint("fp8")
    with made.json("tokenizer.json") as tokenizer:
        tokenizer["truncation"] = {"max_length": 512, "strategy": "LongestFirst", "stride": 0}
    caught(made.check(), "tokenizer-kept", "tokenizer.json", "warning")
    caught(made.check(source=True), "tokenizer-kept", "tokenizer.json")


@plants("tokenizer-kept")
@pytest.mark.parametrize(
    "file", ["chat_template.jinja", "preprocessor_config.json", "tokenizer.json"]
)
def test_a_lost_small_file(checkpoint, file):
    made = checkpoint("fp8", architecture="qwen3_5_multimodal")
    (made.folder / file).unlink()
    caught(made.asset_checks()["nothing_is_lost"], "tokenizer-kept", file)


@plants("config-kept")
@pytest.mark.parametrize(
    ("architecture", "change"),
    [
        ("qwen3", {"layer_types": ["full_attention"] * 2}),
        ("llama", {"layer_types": ["sliding_attention"] * 2}),
        ("llama", {"rms_norm_eps": 0.5}),
    ],
)
def test_a_config_that_drifted(checkpoint, architecture, change):
    made = checkpoint("fp8", architecture=architecture)
    with made.json() as config:
        config |= change
    caught(made.check(source=True), "config-kept", next(iter(change)))


def test_small_files_that_were_only_saved_again(checkpoint):
    made = checkpoint("fp8")
    with made.json() as config, made.json("tokenizer.json"):
        config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    assert not errors(made.check(source=True))


@plants("first-forward")
def test_a_default_dtype_that_the_loader_cannot_run(checkpoint):
    made = checkpoint("mxfp8")
    with made.json() as config:
        config["dtype"] = "float32"
    caught(made.check("transformers"), "first-forward", "dtype")
    caught(made.check(), "first-forward", "dtype", "warning")


@plants("scales-consumed")
def test_transformers_discards_modelopts_scales(healthy):
    caught(healthy("fp8", "trtllm").check("transformers"), "scales-consumed", "weight_scale")


@plants("scales-consumed")
@BOTH_LAYOUTS
def test_renamed_cache_scales(checkpoint, engine):
    made = checkpoint("fp8", engine, kv_cache="fp8")
    assert not errors(made.check(engine))
    with made.tensors() as tensors:
        for name in [name for name in tensors if name.endswith("k_scale")]:
            tensors[name.replace("k_scale", "key_scale")] = tensors.pop(name)
    caught(made.check(engine), "scales-consumed", "k_scale")


@plants("scales-consumed")
def test_a_smoothing_scale_or_rotation_that_is_never_applied(checkpoint, healthy):
    made = checkpoint("int4_awq", "trtllm")
    with made.tensors() as tensors:
        tensors[f"{LAYER}.self_attn.q_proj.pre_quant_scale"] = torch.ones(128)
    caught(made.check("trtllm"), "scales-consumed", "q_proj.pre_quant_scale")
    caught(healthy("mxfp4", rotate=32).check("sglang"), "scales-consumed", "transform_config")
