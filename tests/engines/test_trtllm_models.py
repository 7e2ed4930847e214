"""What is planned and written for TensorRT-LLM suits its class and mapper for each family."""

import json
import re
from fnmatch import fnmatchcase
from functools import cache

import pytest

from quant_pipeline.calibration.calibrate import calibrate
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.checkpoint.files import read_config, read_headers
from quant_pipeline.engines.doubts import unread_rules
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.errors import Refusal
from quant_pipeline.export.checkpoint import write_checkpoint
from quant_pipeline.formats import FORMATS
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.planning.feasibility import select
from tests.inspector.conftest import TOKENS
from tests.inspector.conftest import healthy as healthy
from tests.inspector.helpers import Checkpoint, caught, errors
from tests.preflight.rehearsal.helpers import request
from tests.tiny_models import build_tiny_model, example_config

MIX = ["attention=fp8"]


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    @cache
    def model(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        example_config(model_type).save_pretrained(folder)
        return read_config(folder), take_inventory(folder)

    def plan(model_type, format="nvfp4", engine="trtllm", config=None, **options):
        saved, inventory = model(model_type)
        return select(request(format, engine=engine, **options), saved | (config or {}), inventory)

    return plan


def leaves(selection):
    return {name.rpartition(".")[2] for name in selection.spec.linears}


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
@pytest.mark.parametrize("model", ["deepseek_v3", "deepseek_v32", "glm_moe_dsa"])
def test_latent_attention_is_quantized_only_where_the_plain_loader_reads_it(planned, model, format):
    linears = planned(model, format).spec.linears
    attention = {name.partition("self_attn.")[2] for name in linears if "self_attn" in name}
    assert attention == {"q_b_proj", "o_proj"}
    assert any(".experts." in name for name in linears)


def test_gemma_4_keeps_what_is_built_unquantized(planned):
    assert leaves(planned("gemma4_text")) == {"o_proj", "gate_proj", "up_proj", "down_proj"}


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("glm4_moe", {"layer": MIX}, "rejects a mix"),
        ("deepseek_v3", {"layer": MIX, "engine": "trtllm@1.3.0rc15"}, "rejects a mix"),
        (
            "minimax_m2",
            {"layer": MIX, "engine": "trtllm@1.3.0rc15"},
            "experts unquantized in a mix",
        ),
        ("gemma4_text", {"layer": MIX}, "not in a mix"),
        ("deepseek_v3", {"format": "w4a8"}, "its own conversion script"),
        ("nemotron_h", {"format": "mxfp4"}, "ungated experts"),
        ("llama4_text", {}, "one stacked tensor"),
        ("qwen3_5_moe_text", {"format": "nvfp4a16", "layer": MIX, "gpu": "b200"}, "no input scale"),
        ("qwen3_5", {"format": "nvfp4a16", "layer": MIX}, r"no input scale(.|\n)*--gpu h100"),
    ],
)
def test_what_a_class_cannot_load_is_refused(planned, model, options, cause):
    with pytest.raises(Refusal, match=cause):
        planned(model, **options)


def test_a_budget_mixes_with_unquantized_layers_where_formats_cannot_mix(planned):
    assert planned("glm4_moe", max_kl=0.1).spec.wider == "source"
    assert planned("deepseek_v3", max_kl=0.1).spec.wider == "fp8"


@pytest.mark.parametrize(
    ("model", "format", "is_quantized"),
    [
        ("llama", "fp8", True),
        ("llama", "nvfp4", True),
        ("llama", "fp8_dynamic", False),
        ("llama", "mxfp8", False),
        ("glm4_moe", "nvfp4", False),
    ],
)
def test_replicated_kv_heads_are_quantized_only_if_their_scales_follow(
    planned, model, format, is_quantized
):
    one_head = {"num_key_value_heads": 1}
    assert "k_proj" in leaves(planned(model, format, config=one_head))
    assert ("k_proj" in leaves(planned(model, format, config=one_head, tp=2))) == is_quantized


def test_a_search_never_widens_replicated_kv_heads_to_per_channel_scales(planned):
    options = {"config": {"num_key_value_heads": 1}, "max_kl": 0.1}
    assert planned("llama", "nvfp4a16", **options).spec.wider == "fp8_dynamic"
    assert planned("llama", "nvfp4a16", tp=2, **options).spec.wider == "source"


def test_check_finds_scales_that_replication_would_leave_behind(healthy):
    made = healthy("fp8_dynamic", "trtllm", model=(("num_key_value_heads", 1),))
    assert not errors(made.check("trtllm"))
    assert (
        "replicates" in caught(made.check("trtllm", tp=2), "engine-architecture", "k_proj").message
    )


@pytest.mark.parametrize(
    "name",
    [
        "DeepseekV32ForCausalLM",
        "GlmMoeDsaForCausalLM",
        "KimiK25ForConditionalGeneration",
        "MiniMaxM2ForCausalLM",
        "NemotronHForCausalLM",
        "Gemma4ForConditionalGeneration",
    ],
)
def test_the_families_that_nvidia_publishes_were_read(name):
    assert not list(unread_rules(parse_engine("trtllm"), {"architectures": [name]}))


def test_mambas_convolution_is_excluded_since_it_is_built_as_a_linear_layer(healthy):
    folder = healthy("nvfp4", "trtllm", "nemotron_h").folder
    excluded = declared(folder)["exclude_modules"]
    convolutions = [name for name in read_headers(folder) if name.endswith("conv1d.weight")]
    assert convolutions
    for name in convolutions:
        assert any(fnmatchcase(name.removesuffix(".weight"), glob) for glob in excluded)


def declared(folder):
    return json.loads((folder / "hf_quant_config.json").read_text())["quantization"]


def engine_name(name, depth):
    """The name that TensorRT-LLM's Qwen3.5 class gives a module, or an exclusion pattern."""
    name = re.sub(r"^mtp\.layers\.(\d+)", lambda m: f"model.layers.{depth + int(m[1])}", name)
    name = name.replace("mtp.fc", f"model.layers.{depth}.fc")
    return name.replace("model.language_model.", "model.")


def qwen3_5_faults(folder, gpu):
    """List what TensorRT-LLM's Qwen3.5 class would get wrong in an export in ModelOpt's layout.

    This restates the mapper's needs from its source, and shares nothing with our contract.
    """
    quantization, text = declared(folder), read_config(folder)["text_config"]
    depth, headers = text["num_hidden_layers"], read_headers(folder)
    excluded = [engine_name(glob, depth) for glob in quantization["exclude_modules"]]
    mix = {engine_name(k, depth): v for k, v in quantization.get("quantized_layers", {}).items()}
    faults = []
    for tensor, info in headers.items():
        module, _, leaf = tensor.rpartition(".")
        if ".in_proj_" in module and (leaf != "weight" or info.dtype != "BF16"):
            faults.append(f"{tensor} can't be split by rows")
        is_linear = leaf == "weight" and len(info.shape) == 2 and "layers." in module
        if not is_linear or module.endswith(("mlp.gate", "shared_expert_gate")):
            continue
        built = re.sub(r"\.experts\..*", ".experts", engine_name(module, depth))
        built = re.sub(r"in_proj_(qkv|z)$", "in_proj_qkvz", built)
        built = re.sub(r"in_proj_[ab]$", "in_proj_ba", built)
        built = re.sub(r"\.mlp\.(\w+_proj)$", r".mlp.mlp.\1", built)
        algorithm = mix.get(built, {}).get("quant_algo") if mix else quantization["quant_algo"]
        is_quantized = algorithm and not any(fnmatchcase(built, glob) for glob in excluded)
        if bool(is_quantized) != (f"{module}.weight_scale" in headers):
            faults.append(f"{module} is built otherwise than it is stored")
        if mix and algorithm == "W4A16_NVFP4" and gpu == "b200":
            faults.append(f"{module} would be run with 4-bit activations")
    return faults


QWEN3_5 = ["qwen3_5_multimodal", "qwen3_5_moe"]
# Experts have no kernel in these formats, so they are given the nearest one that has.
EXPERTS_IN = {"int4_awq": "fp8", "fp8_dynamic": "fp8", "fp8_block": "fp8"}


def export(folder, model, format, **options):
    source = build_tiny_model(model, folder / "source")
    asked = request(format, engine="trtllm", method="rtn", **options)
    selection = select(asked, read_config(source), take_inventory(source))
    assert selection.layouts == {"trtllm": "modelopt"}
    assert calibrate(source, TOKENS[:1], selection.spec, folder / "codes", "cpu").passed
    engines, out = [parse_engine("trtllm")], folder / "out"
    write_checkpoint(source, Codes(folder / "codes"), "modelopt", engines, out)
    return out


@pytest.mark.parametrize("model", QWEN3_5)
@pytest.mark.parametrize("format", [*FORMATS, "a mix"])
def test_every_qwen3_5_export_suits_the_mapper(tmp_path, model, format):
    pins = MIX if format == "a mix" else []
    if model == "qwen3_5_moe" and format in EXPERTS_IN:
        pins = [f"experts={EXPERTS_IN[format]}"]
    gpu = "h100" if format in ("int4_awq", "w4a8") else "b200"
    folder = export(tmp_path, model, format.replace("a mix", "nvfp4"), layer=pins, gpu=gpu)
    assert any(name.startswith("mtp.layers.0.") for name in read_headers(folder))
    assert qwen3_5_faults(folder, gpu) == []


def test_an_mtp_layer_that_is_excluded_only_as_mtp_would_be_built_quantized(tmp_path):
    folder = export(tmp_path, "qwen3_5_multimodal", "nvfp4")
    Checkpoint(folder, None).exclude(lambda globs: [g for g in globs if "mtp." not in g])
    assert "mtp.layers.0.mlp.up_proj is built otherwise than it is stored" in qwen3_5_faults(
        folder, "b200"
    )


@pytest.mark.parametrize(
    ("gpu", "has_input_scales", "fails"),
    [("b200", False, True), ("h100", False, False), ("b200", True, False)],
)
def test_check_accepts_a_weight_only_mix_with_input_scales_as_nvidia_writes_it(
    tmp_path, gpu, has_input_scales, fails
):
    made = Checkpoint(export(tmp_path, "qwen3_5_moe", "nvfp4a16", layer=MIX, gpu="h100"), None)
    with made.tensors() as tensors:
        for name in [name for name in tensors if has_input_scales and name.endswith("_scale_2")]:
            tensors[name.replace("weight_scale_2", "input_scale")] = tensors[name].clone()
    found = [f for f in made.check("trtllm", gpu=gpu) if f.rule == "engine-architecture"]
    assert bool(errors(found)) == fails
