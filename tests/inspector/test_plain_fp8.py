"""`quant_method: fp8`, as model makers release it and as transformers writes it."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from quant_pipeline.inspector.checkpoint import status
from tests.inspector.helpers import Checkpoint, caught
from tests.tiny_models import build_tiny_model

ENGINES = ("transformers", "vllm", "sglang", "trtllm")
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture
def released(tmp_path):
    def make(architecture="llama", block=(128, 128), activations="dynamic", **model):
        model = {"num_key_value_heads": 2, "num_attention_heads": 2, "head_dim": 128} | model
        folders = (build_tiny_model(architecture, tmp_path / name, **model) for name in "ab")
        made = Checkpoint(*folders)
        with made.tensors() as tensors:
            for name in [name for name in tensors if name.endswith("_proj.weight")]:
                rows, columns = tensors[name].shape
                down, across = block or (rows, columns)
                blocks = tensors[name].float().view(rows // down, down, columns // across, across)
                scale = blocks.abs().amax((1, 3), keepdim=True) / 448
                tensors[name] = (blocks / scale).view(rows, columns).to(torch.float8_e4m3fn)
                stored = scale[:, 0, :, 0].contiguous() if block else scale.reshape(())
                tensors[f"{name}_scale_inv" if block else f"{name}_scale"] = stored
                if activations == "static":
                    tensors[name.replace("weight", "input_scale")] = torch.tensor(0.2)
        with made.json() as config:
            config["quantization_config"] = {
                "quant_method": "fp8",
                "activation_scheme": activations,
                "weight_block_size": block,
                "modules_to_not_convert": [
                    "lm_head",
                    *(f"model.layers.{n}.mlp.gate" for n in "01"),
                ],
            }
        return made

    return make


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_healthy_blocks_pass_everywhere(released, architecture):
    made = released(architecture, moe_intermediate_size=128)
    findings = made.check(*ENGINES, source=True, deep=True)
    assert status(findings) == status(made.check()) == "passed", findings


def test_one_scale_a_tensor_suits_only_some_engines(released):
    made = released(block=None, activations="static")
    assert status(made.check("vllm", "sglang", source=True)) == "passed"
    for engine in ("trtllm", "transformers"):
        caught(made.check(engine), "engine-format", "fp8")


def test_blocks_that_ranks_would_split(released):
    made = released(intermediate_size=384)
    for linear in ("down_proj", "gate_proj"):
        caught(made.check("vllm", tp=2), "shard-groups", linear)


def test_configs_that_an_engine_rejects(released):
    caught(released(activations="static").check("vllm"), "engine-format", "quantization_config")
    caught(released(block=(64, 64)).check("trtllm"), "engine-format", "quantization_config")


@pytest.mark.parametrize(
    ("rule", "damage"),
    [
        ("scales-finite", lambda scale: scale * torch.nan),
        ("tensors-match-scheme", lambda scale: scale.repeat(2, 1)),
        ("packed-values", lambda scale: 1 / scale),
    ],
)
def test_damaged_scales(released, rule, damage):
    made = released()
    with made.tensors() as tensors:
        tensors[f"{DOWN}.weight_scale_inv"] = damage(tensors[f"{DOWN}.weight_scale_inv"])
    caught(made.check(source=True), rule, DOWN)


@pytest.mark.parametrize(("model", "expected"), [("llama", "passed"), ("qwen3_moe", "unchecked")])
def test_transformers_own_output_raises_no_false_alarm(tmp_path, monkeypatch, model, expected):
    # It asks for a GPU, which only running the model needs.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    source = build_tiny_model(model, tmp_path / "a", head_dim=128, moe_intermediate_size=128)
    made = Checkpoint(shutil.copytree(source, tmp_path / "b"), source)
    quantized = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=FineGrainedFP8Config()
    )
    quantized.save_pretrained(made.folder)
    findings = made.check("transformers", "vllm", source=True)
    assert status(findings) == status(made.check()) == expected, findings
