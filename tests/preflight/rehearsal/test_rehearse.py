import subprocess
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
from torch import nn

from quant_pipeline.errors import Unavailable
from quant_pipeline.planning.feasibility import assess
from quant_pipeline.preflight.rehearsal.rehearse import rehearse
from quant_pipeline.runtime import streaming
from quant_pipeline.schema.steps import REHEARSAL
from quant_pipeline.serving.embedded.fresh_process import FreshProcess
from tests.preflight.rehearsal.helpers import LLAMA_70B, config_only, request
from tests.tiny_models import build_tiny_model

SLIDING_QWEN3 = {"model_type": "qwen3", "use_sliding_window": True, "dtype": "bfloat16"}


def test_a_large_model_is_rehearsed_from_its_config_alone(tmp_path):
    folder = config_only(tmp_path, LLAMA_70B)
    wanted = request(bits=5.5, tp=8, exclude=["layers.79"], kv_cache="fp8")
    outcome = rehearse(wanted, folder, tmp_path, "cpu")
    assert outcome.passed, outcome.findings
    assert len(outcome.facts["recipe"]["linears"]) == 79 * 7
    assert outcome.checks.keys() | assess(wanted, folder).checks.keys() == REHEARSAL.checks.keys()


@pytest.mark.plants("calibration-path")
def test_a_wrapper_that_hides_a_layer_is_caught(tmp_path, monkeypatch):
    """FP-Quant#20: a module that captured inputs hid the attribute that picks a layer's mask."""
    from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3Model

    class Catcher(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

    # Qwen3 as the report met it: the model reads the attribute from each layer.
    forward = Qwen3Model.forward

    def reading_each_layer(self, *args, **kwargs):
        self.config.layer_types = [layer.attention_type for layer in self.layers]
        return forward(self, *args, **kwargs)

    monkeypatch.setattr(Qwen3Model, "forward", reading_each_layer)
    kind = property(lambda layer: layer.self_attn.config.layer_types[layer.self_attn.layer_idx])
    monkeypatch.setattr(Qwen3DecoderLayer, "attention_type", kind, raising=False)
    folder, wanted = config_only(tmp_path, SLIDING_QWEN3), request(method="rtn", engine=["vllm"])
    assert rehearse(wanted, folder, tmp_path, "cpu").passed

    embed = streaming.StreamedModel.embed

    def embed_through_a_wrapper(self, tokens):
        layers = self.skeleton.model.layers
        layers[0] = Catcher(layers[0])
        return embed(self, tokens)

    monkeypatch.setattr(streaming.StreamedModel, "embed", embed_through_a_wrapper)
    (error,) = rehearse(wanted, folder, tmp_path, "cpu").checks["layers_get_their_own_inputs"]
    assert (error.rule, error.severity) == ("calibration-path", "error")
    assert "attention_type" in error.message


def test_giving_every_layer_the_first_ones_mask_is_caught(tmp_path, monkeypatch):
    embed = streaming.StreamedModel.embed

    def embed_with_one_mask(self, tokens):
        batches = embed(self, tokens).batches
        return streaming.HiddenStates([replace(b, arguments=b.arguments[:1] * 2) for b in batches])

    monkeypatch.setattr(streaming.StreamedModel, "embed", embed_with_one_mask)
    outcome = rehearse(
        request(engine=["vllm"]), config_only(tmp_path, SLIDING_QWEN3), tmp_path, "cpu"
    )
    (error,) = outcome.checks["layers_get_their_own_inputs"]
    assert "something else than the whole model" in error.message


def test_a_stage_that_raises_is_reported_with_its_reason(tmp_path, monkeypatch):
    def fail(*_):
        raise ValueError("It lacks:\n  weight_packed")

    monkeypatch.setattr("quant_pipeline.preflight.rehearsal.rehearse.export", fail)
    wanted = request(method="rtn", engine=["vllm"])
    (error,) = rehearse(wanted, config_only(tmp_path, LLAMA_70B), tmp_path, "cpu").findings
    assert error.message.startswith("ValueError: It lacks: weight_packed. ")
    assert "failed the export" in error.message and ".py" not in error.subject
    assert "--exclude" not in error.fix
    assert "in fail" in Path(error.fix.split()[-1].rstrip(".")).read_text()


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: uncorrectable ECC error encountered"),
        RuntimeError("Failed to find C compiler. Please specify via CC environment variable."),
        subprocess.CalledProcessError(1, ["gcc", "cuda_utils.c"]),
        RuntimeError("can't start new thread"),
    ],
    ids=repr,
)
def test_a_machines_fault_is_no_verdict(tmp_path, monkeypatch, error):
    monkeypatch.setattr(
        "quant_pipeline.preflight.rehearsal.rehearse.calibrate", Mock(side_effect=error)
    )
    with pytest.raises(Unavailable):
        rehearse(request(engine=["vllm"]), config_only(tmp_path, LLAMA_70B), tmp_path, "cpu")


def test_a_killed_engine_is_no_verdict_and_its_log_is_kept(tmp_path, monkeypatch):
    call = FreshProcess.call

    def killed_before_generating(process, method, **arguments):
        if method == "generate":
            psutil.Process(call(process, "start", threads=1)).kill()
        return call(process, method, **arguments)

    monkeypatch.setattr(FreshProcess, "call", killed_before_generating)
    with pytest.raises(Unavailable, match="died") as raised:
        rehearse(request(method="rtn"), config_only(tmp_path, LLAMA_70B), tmp_path, "cpu")
    assert Path(raised.value.fix.split()[-1].rstrip(".")).exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type",
    ["phi3", "olmo2", "granite", "gemma2", "gpt_neox", "qwen2_moe", "deepseek_v3", "qwen3_5_moe"],
)
def test_unlisted_decoders_need_no_new_code(tmp_path, model_type):
    folder = build_tiny_model(model_type, tmp_path)
    outcome = rehearse(
        request("int4_awq", engine=["transformers", "vllm"]), folder, tmp_path, "cpu"
    )
    assert outcome.passed, outcome.findings
