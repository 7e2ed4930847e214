"""Exports through a bare `from_pretrained`."""

import json

import pytest
import torch
from compressed_tensors.transform import TransformConfig, apply_transform_config
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from quant_pipeline.formats import FORMATS
from tests.pairs import pairs

# Loaded and calibrated models in one dtype differ only by the order of their sums.
SAME = 0.005


def limit(format):
    """transformers finds dynamic FP8 scales in the model's dtype, and so rounds to other codes."""
    inputs = FORMATS[format].inputs
    return 3 * SAME if inputs and inputs.scale_type == "float32" else SAME


@pytest.mark.parametrize(("format", "dtype"), pairs(FORMATS, ["bfloat16", "float16", "float32"]))
def test_generates_with_default_options(calibrated, format, dtype):
    run = calibrated("qwen2", format, model={"dtype": dtype})
    model = run.load()
    text = model.generate(torch.tensor([[5, 6, 7]]), min_new_tokens=4, max_new_tokens=4)
    assert text.shape == (1, 7)
    assert run.kl(model, planned=False) < (0.05 if "fp8" in format else 0.5)
    if model.dtype == getattr(torch, dtype):
        assert run.kl(model) < limit(format)


@pytest.mark.parametrize("format", FORMATS)
def test_mixed_multimodal_model_loads_as_a_causal_one(calibrated, format):
    run = calibrated("qwen3_5_multimodal", format, widen=".mlp.", kv_cache="fp8")
    assert run.kl(run.load()) < limit(format)


@pytest.mark.parametrize(
    ("architecture", "widen"), pairs(["qwen3_5_multimodal", "gemma3_multimodal"], [".mlp.", None])
)
def test_vision_tower_stays_as_it_is(calibrated, architecture, widen):
    run = calibrated(architecture, "nvfp4", widen=widen)
    folder = run.write()
    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert run.kl(model) < SAME
    before, after = (load_file(each / "model.safetensors") for each in (run.source, folder))
    others = [name for name in before if "language_model" not in name]
    assert len(others) > 10
    assert all(torch.equal(before[name], after[name]) for name in others)


@pytest.mark.parametrize(
    ("architecture", "stacked", "exclude"),
    [("mixtral", False, []), ("qwen3_moe", True, []), ("qwen3_moe", True, ["layers.0.mlp"])],
)
def test_experts_are_read_rightly(calibrated, architecture, stacked, exclude):
    model = {"stacked_experts": stacked, "sharded": True}
    run = calibrated(architecture, "int4_awq", model=model, exclude=exclude)
    assert run.kl(run.load()) < SAME


def test_folded_experts_that_stay_unquantized_keep_their_3d_tensors(calibrated):
    run = calibrated(
        "qwen3_moe",
        "int4_awq",
        model={"stacked_experts": True},
        widen="layers.0.mlp",
        engine=["transformers"],
    )
    name = "model.layers.0.mlp.experts.gate_up_proj"
    assert not torch.equal(run.tensors()[name], load_file(run.source / "model.safetensors")[name])
    assert run.kl(run.load()) < SAME


def test_rotation_is_described_and_needed(calibrated):
    run = calibrated("qwen3", "mxfp8", rotate=32, widen="down_proj")
    assert run.kl(run.load()) > 0.5

    quantization = json.loads((run.write() / "config.json").read_text())["quantization_config"]
    transforms = TransformConfig.model_validate(quantization["transform_config"])
    for scheme in transforms.config_groups.values():
        scheme.apply = [step for step in scheme.apply if step.is_online()]
    model = run.load()
    apply_transform_config(model, transforms)
    assert run.kl(model) < SAME
    assert run.tensors("vllm")["model.layers.0.mlp.up_proj.v_input.weight"].shape == (32, 32)
