"""Files may hold tensors that transformers never loads, such as a layer that predicts ahead."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from quant_pipeline import api
from quant_pipeline.checkpoint.files import tensor_names
from quant_pipeline.errors import Refusal
from quant_pipeline.inspector.checkpoint import status
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.planning.feasibility import assess
from quant_pipeline.preflight.rehearsal.rehearse import rehearse
from quant_pipeline.preflight.rehearsal.twin import build_twin
from tests.loadtest.exports import make_export
from tests.preflight.rehearsal.helpers import request
from tests.tiny_models import build_tiny_model


def with_prediction_layer(folder, architecture="qwen3_moe", **options):
    """As in GLM-4.5 and DeepSeek-V3, it is one more numbered layer."""
    file = (
        build_tiny_model(architecture, folder, num_hidden_layers=3, **options) / "model.safetensors"
    )
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    extra = {
        n.replace("layers.2.", "layers.3."): t.clone()
        for n, t in tensors.items()
        if "layers.2." in n
    }
    extra["model.layers.3.eh_proj.weight"] = torch.ones(128, 256, dtype=torch.bfloat16)
    extra["model.layers.3.enorm.weight"] = torch.ones(128, dtype=torch.bfloat16)
    extra["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    save_file(tensors | extra, file, {"format": "pt"})
    return folder


def kinds(names):
    return {re.sub(r"\.\d+\.", ".N.", name) for name in names}


@pytest.mark.parametrize(
    "build",
    [
        lambda folder: with_prediction_layer(folder, num_local_experts=6),
        lambda folder: build_tiny_model("qwen3_5_multimodal", folder),
    ],
)
def test_a_twin_has_every_kind_of_tensor(tmp_path, build):
    source = build(tmp_path / "source")
    model = take_inventory(source)
    twin = build_twin(source, tmp_path / "twin", model)
    assert kinds(tensor_names(twin)) == kinds(tensor_names(source))
    assert kinds(take_inventory(twin).unloaded) == kinds(model.unloaded) != set()


def test_only_such_a_model_is_rehearsed_apart_from_others_with_its_config(tmp_path):
    plain = build_tiny_model("qwen3_moe", tmp_path / "plain")
    assert "unloaded" not in assess(request("fp8"), plain).facts
    assert assess(request("fp8"), with_prediction_layer(tmp_path / "other")).facts["unloaded"]


@pytest.mark.parametrize(
    ("format", "engine", "stacked"), [("int4_awq", "transformers", False), ("fp8", "trtllm", True)]
)
def test_unquantized_experts_in_such_a_layer_are_no_fault(tmp_path, format, engine, stacked):
    source = with_prediction_layer(tmp_path / "source", stacked_experts=stacked)
    wanted = request(format, method="rtn", engine=[engine, "vllm"], kv_cache="fp8")
    outcome = rehearse(wanted, source, tmp_path, "cpu")
    assert outcome.passed, outcome.findings


def with_tensor(folder, name):
    file = build_tiny_model("llama", folder) / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file(tensors | {name: torch.ones(1, 128, dtype=torch.bfloat16)}, file, {"format": "pt"})
    return folder


def test_a_tensor_without_a_place_leaves_a_server_unverified(tmp_path):
    source = with_tensor(tmp_path / "source", "v_head.summary.weight")
    assert assess(request("fp8"), source).facts["strays"] == ["v_head.summary.weight"]
    export = make_export(source, tmp_path, "fp8", engine=["vllm"])
    engine = export.load_test(tmp_path / "logs").facts["engines"]["vllm"]
    assert engine["verdict"] == "contract" and "v_head.summary.weight" in engine["unverified"]


@pytest.mark.parametrize(("declared", "expected"), [(0, "unchecked"), (1, "passed")])
def test_a_layer_past_the_last_must_be_declared(tmp_path, declared, expected):
    source = with_prediction_layer(tmp_path / "source", num_nextn_predict_layers=declared)
    export = make_export(source, tmp_path, "fp8", engine=["vllm"])
    assert status(api.check(export.checkpoint, "vllm")) == expected


def test_an_adapter_among_the_weights_is_refused(tmp_path):
    source = with_tensor(tmp_path, "model.layers.0.self_attn.q_proj.lora_A.default.weight")
    with pytest.raises(Refusal, match="merge_and_unload"):
        assess(request("fp8"), source)
