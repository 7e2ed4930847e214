"""What becomes of a source's own codes."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from quant_pipeline import api
from quant_pipeline.calibration.calibrate import calibrate
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.calibration.prequantized import recast
from quant_pipeline.engines.contract import COMPRESSED_TENSORS, MODELOPT
from quant_pipeline.formats import FORMATS
from quant_pipeline.formats.scheme import E2M1
from quant_pipeline.inspector.checkpoint import status
from quant_pipeline.inspector.numbers.reader import read_linear
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.models.decoding import PrequantizedWeight
from quant_pipeline.models.source import Source
from quant_pipeline.planning.feasibility import assess
from quant_pipeline.schema.findings import passed
from quant_pipeline.schema.spec import QuantSpec
from tests.conformance.released_models import build_released_model
from tests.loadtest.exports import make_export
from tests.pairs import pairs
from tests.preflight.rehearsal.helpers import request, text_file
from tests.released_models import as_deepseek_v3, as_gpt_oss, release
from tests.tiny_models import build_tiny_model

WHOLE_BLOCKS = {"num_key_value_heads": 4}


def tensors(folder):
    return {k: v for file in Path(folder).glob("*.safetensors") for k, v in load_file(file).items()}


def same_bytes(a, b):
    return a.dtype == b.dtype and torch.equal(*(x.reshape(-1).view(torch.uint8) for x in (a, b)))


@pytest.fixture(scope="module")
def block_fp8(tmp_path_factory):
    source = tmp_path_factory.mktemp("fp8") / "source"
    return release(build_tiny_model("qwen3_moe", source, **WHOLE_BLOCKS))


def test_a_block_fp8_source_gives_the_export_of_its_decoded_copy(block_fp8, tmp_path):
    options = {"method": "best", "engine": ["vllm"], "layer": ["last:1=none"], "dequantize": True}
    a, b = (make_export(one, tmp_path / one.name, "nvfp4", **options) for one in block_fp8)
    files = [{f.name: f.read_bytes() for f in one.checkpoint.iterdir()} for one in (a, b)]
    assert files[0] == files[1]


def test_layers_that_are_left_alone_keep_their_bytes_through_a_whole_run(block_fp8, tmp_path):
    options = api.Options(
        calibration=[text_file(tmp_path)],
        samples=8,
        length=64,
        layer=["attention=none"],
        fold=True,
    )
    result = api.quantize(block_fp8[0], "nvfp4", options)
    assert result.status == "published", result.findings
    folder = Path(result.checkpoints[COMPRESSED_TENSORS])
    before, after = tensors(block_fp8[0]), tensors(folder)
    kept = [name for name in before if name.endswith("_proj.weight") and "self_attn" in name]
    assert len(kept) == 8
    for name in kept:
        assert same_bytes(before[name], after[name])
        assert same_bytes(before[f"{name}_scale_inv"], after[f"{name}_scale"])
    card = (folder / "README.md").read_text()
    assert "the source as released" in card and "8 linear layers keep" in card
    assert status(api.check(folder, ["vllm"], source=block_fp8[0], deep=True)) == "passed"


@pytest.mark.parametrize(("format", "layout"), pairs(FORMATS, [COMPRESSED_TENSORS, MODELOPT]))
def test_an_export_as_the_source_keeps_its_weights(tmp_path, format, layout):
    source = build_tiny_model("llama", tmp_path / "source", **WHOLE_BLOCKS)
    first = make_export(source, tmp_path / "first", format, layout, method="gptq").checkpoint
    again = make_export(first, tmp_path / "again", format, layout, method="gptq").checkpoint
    before, after = tensors(first), tensors(again)
    assert before.keys() == after.keys()
    assert all(same_bytes(before[name], after[name]) for name in before if ".input_" not in name)


def test_only_layers_that_grow_are_warned_of(tmp_path):
    source = build_tiny_model("gpt_oss", tmp_path / "source")
    released, _ = release(source, as_gpt_oss, {"quant_method": "mxfp4"})
    outcome = assess(request("fp8", layer=["experts=none"], exclude=["o_proj"]), released)
    (finding,) = outcome.findings
    assert "leaves 16 linear layers that the source holds in mxfp4" in finding.message


@pytest.mark.parametrize("method", ["rtn", "best"])
def test_a_partial_block_has_a_scale_of_its_own(tmp_path, method):
    source = build_released_model("deepseek_v3", tmp_path / "source")
    name, stored = "model.layers.0.self_attn.kv_a_proj_with_mqa", tensors(source)
    stored = {key: tensor.clone() for key, tensor in stored.items()}
    stored[f"{name}.weight"][128:] *= 2.0**-4
    save_file(stored, source / "model.safetensors", {"format": "pt"})
    export = make_export(source, tmp_path, "fp8_block", "fp8", engine=["trtllm"], method=method)
    whole, partial = tensors(export.checkpoint)[f"{name}.weight_scale_inv"]
    assert (partial < whole / 8).all()
    written = read_linear(StoredCheckpoint(export.checkpoint), name).weight
    assert torch.equal(written, Codes(export.codes).layer(0).weights[name].dequantize())
    for block, original in zip(written.split(64), stored[f"{name}.weight"].split(64), strict=True):
        assert (block - original).norm() < 0.06 * original.float().norm()
    assert passed(api.check(export.checkpoint, ["trtllm", "vllm"], source=source))


def test_trtllm_gets_a_block_fp8_mixture_of_experts_back_as_it_was(tmp_path):
    source = build_released_model("deepseek_v3", tmp_path / "source")
    released, _ = release(source, lambda n, w: None if "eh_proj" in n else as_deepseek_v3(n, w))
    text = {"calibration": [text_file(tmp_path)], "samples": 8, "length": 64}
    result = api.quantize(released, "fp8_block", api.Options(engine="trtllm", method="rtn", **text))
    assert result.status == "published", result.findings
    before, after = tensors(released), tensors(result.checkpoints["fp8"])
    assert before.keys() == after.keys()
    assert all(same_bytes(before[name], after[name]) for name in before)


def test_gpt_oss_in_16_bits_gets_openais_layout(tmp_path):
    source = build_tiny_model("gpt_oss", tmp_path / "source")
    theirs = tensors(release(source, as_gpt_oss, {"quant_method": "mxfp4"})[0])
    export = make_export(source, tmp_path, "mxfp4", "mxfp4", engine=["vllm"], method="gptq")
    ours = tensors(export.checkpoint)
    assert {n: (t.dtype, t.shape) for n, t in ours.items()} == {
        n: (t.dtype, t.shape) for n, t in theirs.items()
    }
    assert passed(api.check(export.checkpoint, ["vllm"], source=source, deep=True))

    def double(stored):
        stored["model.layers.1.mlp.experts.down_proj_scales"] += 1

    assert not passed(api.check(export.damaged(tmp_path / "x", double).checkpoint, source=source))


def test_an_mtp_layer_of_another_design_is_warned_of(tmp_path):
    def with_stranger(name, weight):
        parts, values = as_deepseek_v3(name, weight) or ({name: weight}, weight)
        if "layers.0.self_attn.o_proj" in name:
            parts |= {key.replace("model.layers", "mtp"): parts[key].clone() for key in parts}
        return parts, values

    source = build_tiny_model("llama", tmp_path / "source", **WHOLE_BLOCKS)
    findings = assess(request("fp8_block"), release(source, with_stranger)[0]).findings
    assert [f.subject for f in findings if "written dequantized" in f.message] == [
        "mtp.0.self_attn.o_proj.weight"
    ]


def test_gpt_oss_experts_cast_to_nvfp4_exactly(tmp_path):
    source = build_tiny_model("gpt_oss", tmp_path / "source")
    released, decoded = release(source, as_gpt_oss, {"quant_method": "mxfp4"})
    model = Source(decoded)
    linears = {name: one for name, one in model.inventory.linears.items() if not one.kept}
    tokens = torch.randint(320, (4, 48), generator=torch.Generator().manual_seed(0))
    spec = QuantSpec("nvfp4", "best", tuple(linears), fold=True)
    outcome = calibrate(released, tokens, spec, tmp_path / "codes", "cpu")
    experts = [one for one in linears.values() if one.expert is not None]
    assert outcome.passed and outcome.facts["kept_as_released"] == len(experts) == 16
    for linear in experts:
        cast = Codes(tmp_path / "codes").layer(linear.layer).weights[linear.name]
        assert torch.equal(cast.dequantize(), model.matrix(linear).float())


def test_the_cast_holds_over_seventeen_octaves_and_no_more():
    def cast(octaves, last=1.0):
        codes = torch.tensor([[1.0] * 32 + [last] * 32])
        scales = torch.tensor([[4.0, 2.0 ** (2 - octaves)]])
        one = PrequantizedWeight(codes, scales, (1, 32), torch.ones(()), E2M1)
        return recast([one], FORMATS["nvfp4"]), replace(one, codes=codes.clone()).weight()

    (weight,), values = cast(17)
    assert torch.equal(weight.dequantize(), values)
    assert cast(18)[0] is None
    (weight,), values = cast(120, last=0.0)
    assert torch.equal(weight.dequantize(), values)
