"""The four reports that this project began with, each as a run that succeeds."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from quant_pipeline.api import Options, Refusal, check, passed, quantize
from quant_pipeline.checkpoint.files import read_config, read_headers
from tests.pairs import in_full_matrix
from tests.preflight.rehearsal.helpers import text_file
from tests.tiny_models import build_tiny_model


def publish(model, format, **options):
    data = {"calibration": [text_file(model)], "samples": 8, "length": 48}
    result = quantize(model, format, Options(device="cpu", **data, **options))
    assert result.status == "published", result.findings
    return result


@pytest.mark.parametrize("architecture", ["qwen3_5_multimodal", *in_full_matrix("qwen3_5")])
def test_a_search_on_qwen3_5_publishes(tmp_path, architecture):
    """Model-Optimizer#957."""
    model = build_tiny_model(architecture, tmp_path)
    with pytest.raises(Refusal, match=r"minimum of 4\.5"):
        publish(model, "nvfp4", bits=4)
    result = publish(model, "nvfp4", bits=6)
    assert 5.5 < result.bits <= 6
    assert result.engines == {"transformers": "ran"}


def test_int4_qwen3_5_meets_the_old_trtllm_contract(tmp_path):
    """TensorRT-LLM#14561. The embedded engine running the same codes shows the folds are right."""
    engine = "trtllm@1.3.0rc15"
    model = build_tiny_model("qwen3_5_multimodal", tmp_path)
    result = publish(model, "int4_awq", engine=[engine, "transformers"], kv_cache="fp8")
    assert result.engines == {"trtllm": "contract", "transformers": "ran"}

    folder = Path(result.checkpoints["modelopt"])
    assert passed(check(folder, [engine], source=model, deep=True))
    declared = json.loads((folder / "hf_quant_config.json").read_text())["quantization"]
    assert (declared["group_size"], declared["kv_cache_quant_algo"]) == (128, "FP8")
    headers = read_headers(folder)
    assert {info.dtype for name, info in headers.items() if ".in_proj_" in name} == {"BF16"}
    scales = [name for name in headers if name.endswith(".weight_scale")]
    assert scales and all(f"{name}_2" in headers for name in scales)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["nvfp4", *in_full_matrix("fp8", "mxfp4", "mxfp8")])
def test_the_other_formats_meet_it_too(tmp_path, format):
    publish(build_tiny_model("qwen3_5", tmp_path), format, engine=["trtllm@1.3.0rc15"])


def test_rotated_gptq_on_sliding_window_qwen3_publishes(tmp_path):
    """FP-Quant#20."""
    source = build_tiny_model("qwen3", tmp_path)
    result = publish(source, "nvfp4", method="gptq", rotate=128, engine=["transformers", "vllm"])
    assert result.engines["transformers"] == "contract" and [*result.serve] == ["vllm"]
    config = read_config(Path(result.checkpoints["compressed-tensors"]))
    assert "sliding_attention" in config["layer_types"]
    (rotation,) = config["quantization_config"]["transform_config"]["config_groups"].values()
    assert rotation["head_dim"] == 128


@pytest.mark.parametrize(
    ("format", "dtype"),
    [("mxfp4", "float32"), *in_full_matrix(("mxfp8", "float16"))],
)
def test_mx_formats_generate_with_default_options(tmp_path, format, dtype):
    """auto-round#1657."""
    result = publish(build_tiny_model("llama", tmp_path, dtype), format, method="gptq")
    folder = Path(result.checkpoints["compressed-tensors"])
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert model.generate(torch.tensor([[5]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 4)
    assert "float32" in (folder / "README.md").read_text()
