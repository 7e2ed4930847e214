"""Pre-quantized sources, from a request to a checkpoint that kept their bytes and was served."""
# ruff: noqa: F811

from pathlib import Path

import pytest

from quant_pipeline import api
from quant_pipeline.inspector.numbers import reader
from quant_pipeline.loadtest.on_loader import try_loader
from tests.calibration.test_prequantized import same_bytes, tensors
from tests.conformance.released_models import build_released_model
from tests.conformance.test_emulation import configured, launcher, serving_only_the_model  # noqa: F401
from tests.conformance.test_sglang_loader import exported, judge, sglang  # noqa: F401
from tests.loadtest.exports import make_export
from tests.pairs import FULL_MATRIX
from tests.preflight.rehearsal.helpers import text_file
from tests.preflight.rehearsal.model_types import small_model
from tests.released_models import as_deepseek_v3, as_gpt_oss, release

pytestmark = pytest.mark.slow
ONLY_EXPERTS = ["*=none", "experts=nvfp4"]
SPECULATE = "--spec-method mtp --spec-tokens 1"


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """Its `kv_a_proj_with_mqa` has 192 rows, which end in half a block."""
    source = build_released_model("deepseek_v3", tmp_path_factory.mktemp("deepseek") / "source")

    def encode(name, weight):
        # DeepSeek gives its MTP layer copies of these two.
        copies = {"lm_head": "shared_head.head", "model.embed_tokens": "embed_tokens"}
        if copy := copies.get(name.removesuffix(".weight")):
            return {name: weight, f"model.layers.2.{copy}.weight": weight.clone()}, weight
        return None if "eh_proj" in name else as_deepseek_v3(name, weight)

    return release(source, encode)[0]


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    source = small_model("gpt_oss", tmp_path_factory.mktemp("gpt_oss"))
    return release(Path(source), as_gpt_oss, {"quant_method": "mxfp4"})[0]


def publish(source, format, folder, **options):
    text = {"calibration": [text_file(folder)], "samples": 8, "length": 64}
    result = api.quantize(source, format, api.Options(engine=["vllm"], **text, **options))
    assert result.status == "published", result.findings
    assert result.engines == {"vllm": "emulated"}
    (checkpoint,) = result.checkpoints.values()
    return tensors(source), tensors(checkpoint)


@pytest.mark.usefixtures("serving_only_the_model")
def test_vllm_serves_nvfp4_experts_with_the_rest_as_released(deepseek, tmp_path):
    before, after = publish(deepseek, "nvfp4", tmp_path, layer=ONLY_EXPERTS, engine_arg=[SPECULATE])
    quantized = [name.removesuffix("_scale_inv") for name in before if name.endswith("_inv")]
    # Layer 2 is the MTP layer, whose experts are left alone too.
    kept = [name for name in quantized if ".layers.1.mlp.experts." not in name]
    assert len(kept) == 36 and "model.layers.1.mlp.experts.0.up_proj.weight_packed" in after
    for name in kept:
        assert same_bytes(before[name], after[name])
        assert same_bytes(before[f"{name}_scale_inv"], after[f"{name}_scale"])


@pytest.mark.usefixtures("serving_only_the_model")
def test_vllm_serves_gpt_oss_with_its_experts_in_4_bits(gpt_oss, tmp_path):
    before, after = publish(gpt_oss, "mxfp4", tmp_path)
    assert before.keys() == after.keys()
    assert all(same_bytes(before[name], after[name]) for name in before)


@pytest.mark.skipif(not FULL_MATRIX, reason="only with FULL_MATRIX=1")
def test_vllm_notices_experts_that_are_stacked_out_of_order(gpt_oss, launcher, tmp_path):
    def reverse(stored):
        stored |= {name: stored[name].flip(0) for name in stored if name.endswith("_blocks")}

    export = make_export(gpt_oss, tmp_path, "mxfp4", "mxfp4", engine=["vllm"])
    outcome = export.damaged(tmp_path / "x", reverse).load_test(tmp_path, {"vllm": launcher})
    assert outcome.facts["engines"]["vllm"]["verdict"] == "failed"


def test_vllm_serves_the_fp8_layout(deepseek, launcher, tmp_path):
    export = make_export(
        deepseek, tmp_path, "fp8_block", "fp8", engine=["vllm"], engine_arg=[SPECULATE]
    )
    outcome = export.load_test(tmp_path, {"vllm": launcher})
    assert outcome.facts["engines"]["vllm"]["verdict"] == "emulated", outcome.findings


@pytest.mark.parametrize(
    ("model", "format", "layer", "layout"),
    [
        ("deepseek", "nvfp4", ONLY_EXPERTS, None),
        ("deepseek", "fp8_block", [], "fp8"),
        ("gpt_oss", "mxfp4", [], None),
    ],
)
def test_sglang_loads_it(sglang, exported, request, model, format, layer, layout):
    source = request.getfixturevalue(model)
    assert not judge(sglang, exported(source, format, *layer, layout=layout, gpu="b200"))


def test_sglangs_stacked_experts_are_compared_with_our_reader(
    sglang, exported, gpt_oss, monkeypatch
):
    export = exported(gpt_oss, "mxfp4", layout=None, gpu="b200")
    monkeypatch.setattr(reader, "E8M0_BIAS", 126)
    outcome = try_loader(sglang, export.request, export.checkpoint, export.checkpoint.parent)
    assert {finding.rule for finding in outcome.findings} == {"packed-values"}


def test_sglang_needs_the_block_size_under_linear(sglang, exported, deepseek, tmp_path):
    def by_name_only(config):
        for group in config["quantization_config"]["config_groups"].values():
            group["targets"] = [target for target in group["targets"] if target != "Linear"]

    export = exported(deepseek, "nvfp4", *ONLY_EXPERTS, layout=None, gpu="b200")
    assert judge(sglang, export.damaged(tmp_path / "x", config=by_name_only))
