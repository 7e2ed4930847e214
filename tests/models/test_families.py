"""Layers that share state, and experts however they are stored."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from quant_pipeline import api
from quant_pipeline.calibration import calibrate as calibration
from quant_pipeline.engines.contract import COMPRESSED_TENSORS
from quant_pipeline.errors import Refusal
from quant_pipeline.inspector.checkpoint import status
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.models.shrink import shrink_config
from quant_pipeline.models.source import Source
from quant_pipeline.planning.feasibility import assess
from quant_pipeline.preflight.rehearsal.layer_inputs import check_layer_inputs
from quant_pipeline.preflight.rehearsal.rehearse import rehearse
from quant_pipeline.runtime import layer as layers
from tests.loadtest.exports import make_export
from tests.preflight.rehearsal.helpers import config_only, request, text_file
from tests.preflight.rehearsal.model_types import real_config, small_model
from tests.tiny_models import build_tiny_model

TOKENS = torch.randint(3, 320, (5, 48), generator=torch.Generator().manual_seed(0))


def quick(folder, **options):
    return api.Options(calibration=[text_file(folder)], samples=8, length=64, **options)


@pytest.mark.parametrize("model_type", ["gemma4", "hy_v4", "zaya"])
def test_what_layers_hand_on_arrives(tmp_path, monkeypatch, model_type):
    source = small_model(model_type, tmp_path)
    assert check_layer_inputs(source, TOKENS, "cpu").facts["kl"] < 1e-6
    handed_on = layers.handed_on

    def shuffled(*arguments):
        return torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda x: x.roll(1, 0), handed_on(*arguments)
        )

    monkeypatch.setattr(layers, "handed_on", shuffled)
    assert check_layer_inputs(source, TOKENS, "cpu").facts["kl"] > 1e-5


def test_a_resumed_run_still_has_the_shared_cache(tmp_path, monkeypatch):
    source = small_model("gemma4", tmp_path / "source")
    whole = make_export(source, tmp_path / "whole", "fp8", method="best", engine=["vllm"])
    calibrate_layer, last = calibration.calibrate_layer, Source(source).inventory.layer_count - 1

    def dying(job, layer, *rest):
        if layer.index == last:
            raise KeyboardInterrupt
        return calibrate_layer(job, layer, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(calibration, "calibrate_layer", dying)
        make_export(source, tmp_path / "cut", "fp8", method="best", engine=["vllm"])
    resumed = make_export(source, tmp_path / "cut", "fp8", method="best", engine=["vllm"])
    for file in whole.checkpoint.glob("*.safetensors"):
        assert file.read_bytes() == (resumed.checkpoint / file.name).read_bytes()


def test_a_twin_keeps_overrides_and_shared_layers_in_their_places():
    text = shrink_config(real_config("gemma4")).text_config
    kinds = set(zip(text.layer_types, text.kv_sharing_modes, strict=True))
    assert len(kinds) == text.num_hidden_layers == 6
    for index, kind in enumerate(text.layer_types):
        assert text.per_layer_config[index].head_dim == (64 if kind == "full_attention" else 32)


def test_a_bias_that_transformers_loads_in_float32_stays_so(tmp_path):
    parameters = Source(build_tiny_model("deepseek_v3", tmp_path)).read("model.layers.1.mlp.gate.")
    assert parameters["model.layers.1.mlp.gate.e_score_correction_bias"].dtype == torch.float32


def transposed_in_the_files(folder):
    """As Qwen3-VL is published. Its sizes must differ for transformers to notice."""
    source = small_model("qwen3_vl_moe", folder, moe_intermediate_size=96)
    tensors = {name: one.clone() for name, one in load_file(source / "model.safetensors").items()}
    for name, one in tensors.items():
        if ".experts." in name and one.shape[1] != (128 if "gate_up" in name else 96):
            tensors[name] = one.mT.contiguous()
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    return source


@pytest.mark.parametrize("model_type", ["granitemoe", "llama4_text", "qwen3_vl_moe", "step3p7"])
def test_stacked_experts_publish_for_an_engine_that_reads_them(tmp_path, model_type):
    is_qwen = model_type == "qwen3_vl_moe"
    sparse = {"mlp_layer_types": ["sparse"] * 2} if model_type == "step3p7" else {}
    source = (transposed_in_the_files if is_qwen else partial(small_model, model_type, **sparse))(
        tmp_path
    )
    # One layer's experts stay stacked, and what is folded into them must land in the right places.
    options = quick(tmp_path, layer=["layers.0.*experts=none"], fold=True)
    result = api.quantize(source, "nvfp4", options)
    assert result.status == "published", result.findings
    assert result.engines == {"vllm": "contract"}
    assert any("No engine was named" in finding.message for finding in result.findings)
    findings = api.check(result.checkpoints[COMPRESSED_TENSORS], source=source, deep=True)
    assert status(findings) == "passed", findings
    with pytest.raises(Refusal, match="only from one unquantized tensor"):
        api.quantize(source, "fp8", quick(tmp_path, engine=["transformers"]))


def test_experts_with_biases_are_refused_with_a_way_out(tmp_path):
    with pytest.raises(Refusal, match="experts have biases") as caught:
        api.quantize(small_model("gpt_oss", tmp_path), "fp8", quick(tmp_path))
    assert "--layer experts=none" in caught.value.fix


def test_a_layer_that_is_never_called_is_left_alone(tmp_path):
    folder = config_only(tmp_path, {"model_type": "jamba", "num_hidden_layers": 8})
    wanted = request("fp8", engine="vllm")
    assessed = assess(wanted, folder)
    left = {row["name"] for row in assessed.facts["layers"] if "never calls" in str(row["left"])}
    assert left == {"model.layers.*.mamba.dt_proj"} <= {x.subject for x in assessed.findings}
    assert (outcome := rehearse(wanted, folder, tmp_path, "cpu")).passed, outcome.findings


def test_latent_projections_are_quantized_and_their_router_is_not(tmp_path):
    sizes = {"n_routed_experts": 8, "moe_latent_size": 1024, "hybrid_override_pattern": "M*E"}
    folder = config_only(tmp_path, {"model_type": "nemotron_h"} | sizes)
    linears = take_inventory(folder).linears.values()
    assert {x.role.rpartition(".")[2] for x in linears if x.kept} == {"gate"}
    outcome = rehearse(request(engine="vllm"), folder, tmp_path, "cpu")
    assert outcome.passed, outcome.findings
    assert sum("latent_proj" in name for name in outcome.facts["recipe"]["linears"]) == 2


def test_kimi_k2_needs_none_of_its_own_code(tmp_path):
    source = build_tiny_model("deepseek_v3", tmp_path)
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(
        json.dumps(config | {"model_type": "kimi_k2", "auto_map": code})
    )
    (source / "own.py").write_text("raise SystemExit('The code ran.')\n")
    result = api.quantize(source, "fp8", quick(tmp_path))
    assert (result.status, result.engines) == ("published", {"vllm": "contract"}), result.findings
