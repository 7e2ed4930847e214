"""Data-free rounding never runs the model, and gives what rounding beside a forward pass gives."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from quant_pipeline.calibration.calibrate import calibrate
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.errors import Refusal
from quant_pipeline.planning.feasibility import make_spec
from quant_pipeline.runtime.streaming import StreamedModel
from tests.preflight.rehearsal.helpers import request
from tests.tiny_models import build_tiny_model

TOKENS = torch.randint(320, (2, 32), generator=torch.Generator().manual_seed(0))
NO_TEXT = torch.zeros(0, 32, dtype=torch.long)


@pytest.mark.parametrize(
    ("architecture", "model", "format", "options"),
    [
        ("qwen2", {}, "fp8_dynamic", {"layer": ["lm_head=fp8_dynamic"]}),
        ("llama", {}, "mxfp4", {"rotate": 32}),
        ("mixtral", {}, "fp8_block", {}),
        ("qwen3_moe", {"stacked_experts": True}, "nvfp4a16", {"layer": ["o_proj=mxfp8"]}),
    ],
)
def test_the_codes_are_those_of_rtn(tmp_path, monkeypatch, architecture, model, format, options):
    source = build_tiny_model(architecture, tmp_path / "source", **model)
    spec = make_spec(request(format, method="rtn", engine="vllm", **options), source)
    assert spec.data_free
    assert calibrate(source, TOKENS, replace(spec, data_free=False), tmp_path / "run", "cpu").passed
    for name in ("layer", "embed", "logits"):
        monkeypatch.delattr(StreamedModel, name)
    assert not calibrate(source, NO_TEXT, spec, tmp_path / "free", "cpu").findings

    for index in range(2):
        expected, got = (Codes(tmp_path / one).overlay(index) for one in ("run", "free"))
        torch.testing.assert_close(got.tensors, expected.tensors, rtol=0, atol=0)
    assert bool(got.head) == bool(spec.head)
    assert not got.head or torch.equal(got.head.weight, expected.head.weight)


@pytest.mark.parametrize("part", ["mlp.up_proj", "input_layernorm"])
def test_a_weight_that_is_not_finite_is_named(tmp_path, part):
    source = build_tiny_model("llama", tmp_path / "source")
    tensors = {name: one.clone() for name, one in load_file(source / "model.safetensors").items()}
    tensors[f"model.layers.1.{part}.weight"].view(-1)[5] = torch.nan
    (source / "model.safetensors").unlink()
    save_file(tensors, source / "model.safetensors")
    spec = make_spec(request("fp8_dynamic", method="rtn"), source)
    with pytest.raises(Refusal, match=rf"1 of the values in the source's .*1\.{part}"):
        calibrate(source, NO_TEXT, spec, tmp_path / "codes", "cpu")
