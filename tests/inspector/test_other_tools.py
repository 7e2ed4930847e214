"""Checkpoints that other tools really made: no false alarms, and no missed ones."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from quant_pipeline.formats import ALL
from quant_pipeline.inspector.checkpoint import status
from quant_pipeline.inspector.numbers.reader import read_linear
from quant_pipeline.inspector.stored import StoredCheckpoint
from tests.inspector.helpers import Checkpoint, caught, errors, flatten, run_peer
from tests.loadtest.exports import scale_weights
from tests.pairs import in_full_matrix, pairs
from tests.tiny_models import ARCHITECTURES, build_tiny_model

PEERS_PYTHON = Path(__file__).parents[2] / ".venv-peers/bin/python"
FIVE = [f"llama:{format}" for format in ALL]
DOWN = "model.layers.0.mlp.down_proj"
RC15 = "trtllm@1.3.0rc15"

# Each format and each architecture occurs at least once for each tool.
MODELOPT = [
    "llama:mxfp4",
    "llama:mxfp8",
    "llama:fp8_cache",
    "gemma3:int4_awq",
    "qwen2:int4_awq",
    "qwen3_5:fp8",
]
MODELOPT += ["mixtral:fp8", "qwen3_moe:nvfp4", "qwen3_5_multimodal:nvfp4"]
MODELOPT += in_full_matrix("llama:fp8", "llama:nvfp4", "llama:int4_awq")
CORRUPT = ["qwen3_5:int4_awq", "qwen3_5_multimodal:int4_awq_cache"]
LLM_COMPRESSOR = ["llama:nvfp4", "llama:int4_awq", "llama:mxfp4", "llama:mxfp8"]
LLM_COMPRESSOR += ["qwen2:fp8_dynamic", "llama:w4a16_asym", "llama:nvfp4a16", "llama:fp8_cache"]
LLM_COMPRESSOR += ["whole_heads:fp8_block", "gemma3:fp8", "qwen3_moe:fp8", "qwen3_moe:mxfp4"]
LLM_COMPRESSOR += ["llama:w8a8", "llama:w8a16"]
LLM_COMPRESSOR += in_full_matrix("llama:fp8", "llama:fp8_dynamic", "qwen2:fp8")
INTEGER_LAYOUTS = ["llama:auto_round", "llama:auto_gptq", "llama:auto_awq"]
UNPACKED = "whole_heads:w4a8"
DEPLOYED = ["qwen2:fp8_dynamic", "whole_heads:fp8_block", "llama:nvfp4a16", UNPACKED]
FAULTY = ["float32:mxfp8", "qwen3_moe:nvfp4", "mixtral:fp8", "qwen3_5_multimodal:fp8"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for architecture in ARCHITECTURES:
        build_tiny_model(architecture, folder / architecture)
    build_tiny_model("llama", folder / "float32", "float32")
    build_tiny_model("llama", folder / "whole_heads", num_key_value_heads=4)
    return folder


@pytest.fixture(scope="module")
def modelopt(models, tmp_path_factory):
    out = tmp_path_factory.mktemp("modelopt")
    return run_peer(sys.executable, "modelopt", models, out, MODELOPT + CORRUPT)


def in_peers_environment(tool, models, tmp_path_factory, cases):
    if not PEERS_PYTHON.exists():
        pytest.skip("The other tools are not installed; `make test-all` installs them.")
    return run_peer(PEERS_PYTHON, tool, models, tmp_path_factory.mktemp(tool), cases)


@pytest.fixture(scope="module")
def llm_compressor(models, tmp_path_factory):
    cases = [*LLM_COMPRESSOR, *FAULTY, UNPACKED, "llama:rotated", "llama:w4_int8"]
    return in_peers_environment("llm_compressor", models, tmp_path_factory, cases)


@pytest.fixture(scope="module")
def autoround(models, tmp_path_factory):
    return in_peers_environment("autoround", models, tmp_path_factory, [*FIVE, *INTEGER_LAYOUTS])


def sglang_for(made, case):
    """SGLang, unless it is known to fail on these healthy files, which `check` must then say."""
    if case not in ("llama:mxfp8", "qwen3_moe:mxfp4"):
        return ["sglang"]
    assert status(made.check("sglang")) == "failed"
    return []


def stock_loader_kl(made):
    """What a bare `from_pretrained` really makes of a checkpoint."""
    tokens = torch.arange(3, 67)[None]
    with torch.no_grad():
        expected, got = (
            AutoModelForCausalLM.from_pretrained(folder)(tokens).logits.float().log_softmax(-1)
            for folder in (made.source, made.folder)
        )
    return (expected.exp() * (expected - got)).sum(-1).mean().item()


@pytest.mark.parametrize("case", MODELOPT)
def test_modelopt_raises_no_false_alarm(modelopt, case):
    engines = ["trtllm"] if "int4" in case or "mxfp4" in case else ["trtllm", "vllm", "sglang"]
    if case == "qwen3_5_multimodal:nvfp4":
        # ModelOpt quantizes in_proj_qkv, which is a true alarm (TensorRT-LLM#16075).
        caught(modelopt[case].check(engines.pop(0)), "engine-architecture", "in_proj_qkv")
    findings = modelopt[case].check(*engines, source=True, deep=True)
    assert status(findings) == "passed", findings
    assert status(modelopt[case].check()) == "passed"


@pytest.mark.plants("engine-architecture")
@pytest.mark.parametrize("case", CORRUPT)
def test_rc15s_rejection_of_modelopts_qwen3_5_is_explained(modelopt, case):
    """TensorRT-LLM#14561."""
    findings = modelopt[case].check(RC15)
    renamed = caught(findings, "engine-architecture", "in_proj_qkv.weight_scale").message
    assert "weight_scale_inv" in renamed and "expects 2 rows" in renamed and "(256, 1)" in renamed
    later = modelopt[case].check("trtllm@1.4.0")
    assert "(128, 128)" in caught(later, "engine-architecture", "in_proj_qkv").message
    assert not any("weight_scale_inv" in finding.message for finding in later)


def test_the_explanation_has_the_reports_own_numbers(modelopt, tmp_path):
    made = modelopt["qwen3_5:int4_awq"]
    made = Checkpoint(shutil.copytree(made.folder, tmp_path / "4b"), made.source)
    with made.tensors() as tensors:
        name = "model.layers.0.linear_attn.in_proj_qkv"
        tensors[f"{name}.weight"] = torch.zeros(8192 // 2, 2560, dtype=torch.uint8)
        tensors[f"{name}.weight_scale"] = torch.ones(8192, 20)
    message = caught(made.check(RC15), "engine-architecture", f"{name}.weight_scale").message
    assert "expects 64 rows" in message and "(8192, 20)" in message


@pytest.mark.plants("function-kept")
@pytest.mark.parametrize("case", CORRUPT)
def test_modelopts_silent_corruption_of_qwen3_5_is_caught(modelopt, case):
    caught(modelopt[case].check(), "function-kept", "layers.0.input_layernorm")
    measured = caught(modelopt[case].check(source=True), "function-kept", "layers.0.linear_attn")
    assert "input_layernorm" in measured.message


@pytest.mark.parametrize(
    ("format", "method"),
    [
        ("int4_awq", "gptq"),
        ("nvfp4", "rtn"),
        ("mxfp8", "rtn"),
        *in_full_matrix(*((format, "gptq") for format in ALL if format != "int4_awq")),
    ],
)
def test_our_qwen3_5_avoids_those_faults(healthy, format, method):
    made = healthy(format, RC15, "qwen3_5_multimodal", method=method, kv_cache="fp8")
    assert not errors(flatten(made.asset_checks()))
    findings = made.check(RC15, source=True, deep=True)
    assert status(findings) == "passed", findings
    assert not [finding for finding in findings if finding.rule == "engine-architecture"]


@pytest.mark.plants("engine-architecture")
def test_the_asset_check_stops_an_export_that_rc15_would_reject(checkpoint):
    made = checkpoint("int4_awq", "trtllm", "qwen3_5")
    made.request = made.request.model_copy(update={"engine": [RC15]})
    caught(made.asset_checks()["engine_maps_every_tensor"], "engine-architecture", "weight_scale")


@pytest.mark.slow
@pytest.mark.parametrize("case", LLM_COMPRESSOR)
def test_llm_compressor_raises_no_false_alarm(llm_compressor, case):
    made = llm_compressor[case]
    findings = made.check("transformers", "vllm", *sglang_for(made, case), source=True, deep=True)
    assert status(findings) == "passed", findings
    assert status(made.check()) == "passed"


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [*(c for c in LLM_COMPRESSOR if c.startswith(("llama", "whole", "qwen2"))), UNPACKED]
)
def test_the_reader_agrees_with_the_stock_loader(llm_compressor, case):
    model = AutoModelForCausalLM.from_pretrained(llm_compressor[case].folder)
    model(torch.arange(3, 9)[None])  # The first forward pass decompresses the weights.
    stored = StoredCheckpoint(llm_compressor[case].folder)
    assert len(stored.known) == 14
    for name in stored.known:
        loaded = model.get_submodule(name).weight.float()
        torch.testing.assert_close(read_linear(stored, name).weight, loaded, rtol=0.01, atol=0)


@pytest.mark.slow
def test_llm_compressors_w4a8_is_healthy_but_not_packed_as_servers_need(llm_compressor):
    made = llm_compressor[UNPACKED]
    assert status(made.check(source=True, deep=True)) == "passed"
    assert status(made.check("transformers", source=True, deep=True)) == "passed"
    for engine in ("vllm", "sglang"):
        assert "only packed" in caught(made.check(engine), "engine-format", "int4").message


def scale_of(tensors):
    return tensors[f"{DOWN}.weight_scale"]


def with_nan(tensors):
    values = scale_of(tensors).float()
    values[0, 0] = torch.nan
    tensors[f"{DOWN}.weight_scale"] = values.to(scale_of(tensors).dtype)


def swap_key_and_value(tensors):
    for key in [name for name in tensors if "layers.0.self_attn.k_proj" in name]:
        value = key.replace("k_proj", "v_proj")
        tensors[key], tensors[value] = tensors[value], tensors[key]


PLANTED = {
    "lost scale": (lambda tensors: tensors.pop(f"{DOWN}.weight_scale"), "tensors-match-scheme"),
    "transposed scale": (
        lambda tensors: tensors.update({f"{DOWN}.weight_scale": scale_of(tensors).T.contiguous()}),
        "tensors-match-scheme",
    ),
    "NaN scale": (with_nan, "scales-finite"),
    "lost norm": (lambda tensors: tensors.pop("model.norm.weight"), "weights-kept"),
    "doubled scale": (scale_weights(DOWN, 2), "packed-values|function-kept"),
    "swapped projections": (swap_key_and_value, "packed-values|function-kept"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "case"), pairs(PLANTED, DEPLOYED))
def test_faults_planted_in_llm_compressors_exports(llm_compressor, case, fault, tmp_path):
    healthy, (edit, rules) = llm_compressor[case], PLANTED[fault]
    made = Checkpoint(shutil.copytree(healthy.folder, tmp_path / "damaged"), healthy.source)
    with made.tensors() as tensors:
        edit(tensors)
    found = {finding.rule for finding in errors(made.check(source=True, deep=True))}
    assert found & {*rules.split("|")}, found


@pytest.mark.slow
def test_llm_compressors_rotation_is_applied(llm_compressor):
    findings = llm_compressor["llama:rotated"].check("vllm", source=True, deep=True)
    assert status(findings) == "passed", findings


@pytest.mark.slow
@pytest.mark.parametrize("case", FIVE)
def test_autoround_raises_no_false_alarm(autoround, case):
    engines = ["vllm"] if case == "llama:fp8" else ["transformers", "vllm"]
    engines += sglang_for(autoround[case], case)
    findings = autoround[case].check(*engines, source=True, deep=True)
    assert status(findings) == "passed", findings


@pytest.mark.slow
@pytest.mark.parametrize("case", INTEGER_LAYOUTS)
def test_autorounds_integer_layouts_compute_what_the_source_does(autoround, case):
    findings = autoround[case].check(source=True, deep=True)
    assert status(findings) == "passed", findings


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_w8a8_is_refused_on_blackwell(llm_compressor, engine):
    made = llm_compressor["llama:w8a8"]
    assert status(made.check(engine, gpu="h100")) == "passed"
    assert "to 9.0" in caught(made.check(engine, gpu="b200"), "engine-format", "int8").message


@pytest.mark.slow
def test_an_unknown_scheme_is_unchecked(llm_compressor):
    made = llm_compressor["llama:w4_int8"]
    assert status(made.check("vllm", source=True, deep=True)) == "unchecked"


@pytest.mark.slow
def test_alarms_on_other_tools_output_are_true(autoround, llm_compressor):
    unlisted_head = autoround["llama:fp8"]
    caught(unlisted_head.check("transformers"), "exclusions-match", "lm_head")
    experts = llm_compressor["qwen3_moe:nvfp4"]
    caught(experts.check("transformers"), "engine-architecture", "experts")
    renamed = llm_compressor["mixtral:fp8"]
    caught(renamed.check(), "tensor-names", "block_sparse_moe.experts")
    assert stock_loader_kl(llm_compressor["qwen3_moe:fp8"]) < 0.1
    for made in (unlisted_head, experts, renamed):
        assert not stock_loader_kl(made) < 0.2

    caught(llm_compressor["qwen3_5_multimodal:fp8"].check(source=True), "weights-kept", "mtp")


@pytest.mark.slow
@pytest.mark.plants("first-forward")
def test_an_mx_export_that_fails_at_the_first_forward_pass(llm_compressor):
    """auto-round#1657."""
    made = llm_compressor["float32:mxfp8"]
    caught(made.check("transformers"), "first-forward", "dtype")
    with pytest.raises(RuntimeError, match="same dtype"):
        stock_loader_kl(made)
