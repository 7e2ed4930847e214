"""The load test's checks of MTP layers, which need no engine."""

from dataclasses import replace

import pytest
import torch

from quant_pipeline.engines.contract import COMPRESSED_TENSORS, MODELOPT
from quant_pipeline.loadtest import load_test
from quant_pipeline.loadtest.draft import Drafts, check_drafts
from tests.loadtest.exports import make_export
from tests.mtp_models import build_drafting_model
from tests.tiny_models import build_tiny_model

BLOCK = "model.layers.2"


def of_mtp(outcome, severity="error"):
    return [f for f in outcome.findings if f.rule == "mtp-layer" and f.severity == severity]


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm")
    source = build_drafting_model("glm4_moe", folder / "source")
    return make_export(source, folder, "fp8_dynamic", engine=["sglang"])


def test_a_healthy_draft_agrees_as_often_as_the_originals(glm, tmp_path):
    outcome = glm.load_test(tmp_path)
    assert outcome.passed and not of_mtp(outcome, "warning") + of_mtp(outcome, "unchecked")
    original = outcome.facts["original_draft_agreement"]
    assert original > 0.3 and outcome.facts["draft_agreement"] > 0.9 * original
    assert 0 < outcome.facts["draft_kl"] < 0.1


def test_a_folded_model_gives_its_mtp_layer_the_hidden_states_that_it_was_trained_on(tmp_path):
    source = build_drafting_model("qwen3_5", tmp_path / "source", hidden_share=1)
    export = make_export(source, tmp_path, "fp8_dynamic", MODELOPT, engine=["trtllm"], fold=True)
    outcome = export.load_test(tmp_path / "logs")
    assert not of_mtp(outcome) and outcome.facts["draft_kl"] < 0.02


def test_a_collapse_is_reported_beside_the_originals_rate(glm, tmp_path):
    def swap_halves(tensors):
        name = f"{BLOCK}.eh_proj.weight"
        tensors[name] = tensors[name].roll(len(tensors[name]), 1)

    outcome = glm.damaged(tmp_path / "damaged", swap_halves).load_test(tmp_path)
    assert outcome.facts["draft_agreement"] < 0.1 < 0.3 < outcome.facts["original_draft_agreement"]
    assert {f.subject for f in of_mtp(outcome)} == {"the MTP layer", f"{BLOCK}.eh_proj.weight"}


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("mlp.experts.3.down_proj", lambda tensors, name: tensors[name][0].neg_()),
        ("shared_head.norm", lambda tensors, name: tensors[name].fill_(torch.nan)),
        ("self_attn.o_proj", dict.pop),
        ("hnorm", lambda tensors, name: tensors.update({name: tensors[name][1:]})),
    ],
    ids=["one row", "NaN", "lost", "shape"],
)
def test_a_damaged_tensor_fails(glm, name, edit, tmp_path):
    name = f"{BLOCK}.{name}.weight"
    damaged = glm.damaged(tmp_path / "damaged", lambda tensors: edit(tensors, name))
    assert name in {finding.subject for finding in of_mtp(damaged.load_test(tmp_path))}


@pytest.mark.parametrize("forgotten", [r"layers\.2", "decoder"])
def test_a_layer_that_the_engine_would_build_quantized_fails(glm, forgotten, tmp_path):
    def forget(config):
        listed = config["quantization_config"]["ignore"]
        listed[:] = [pattern for pattern in listed if forgotten not in pattern]

    outcome = glm.damaged(tmp_path / "damaged", config=forget).load_test(tmp_path)
    assert not outcome.passed and all(
        f.subject.startswith(BLOCK) for f in outcome.findings if f.severity == "error"
    )


def test_a_draft_that_was_never_right_still_shows_wrong_hidden_states(tmp_path, monkeypatch):
    """The tensors are intact and both rates are near 0, so only the drafts' KL can tell."""
    source = build_drafting_model("qwen3_5_moe", tmp_path / "source", hidden_share=30)
    export = make_export(source, tmp_path, "fp8_dynamic", COMPRESSED_TENSORS, engine=["vllm"])
    outcome = export.load_test(tmp_path / "logs")
    assert outcome.passed and "untrained" in of_mtp(outcome, "warning")[0].fix

    inputs = load_test.StreamedModel.head_inputs
    calls = iter(range(1000))

    def permuted_for_the_export(model, batch):
        return inputs(model, batch).roll(next(calls) % 2, -1)

    monkeypatch.setattr(load_test.StreamedModel, "head_inputs", permuted_for_the_export)
    (error,) = of_mtp(export.load_test(tmp_path / "logs"))
    assert "from the original's" in error.message


def test_a_layer_of_another_design_has_its_tensors_checked(tmp_path):
    source = build_tiny_model("qwen3_5_multimodal", tmp_path / "source")
    export = make_export(source, tmp_path, "fp8_dynamic", engine=["vllm"])
    outcome = export.load_test(tmp_path / "logs")
    assert outcome.passed and of_mtp(outcome, "unchecked") and "draft_kl" not in outcome.facts
    damaged = export.damaged(tmp_path / "damaged", lambda tensors: tensors["mtp.fc.weight"].zero_())
    assert of_mtp(damaged.load_test(tmp_path / "logs"))


@pytest.mark.parametrize(
    ("changes", "severities"),
    [
        ({}, []),
        ({"agreement": 0.65}, ["warning"]),
        ({"agreement": 0.3}, ["error"]),
        ({"agreement": 0.3, "tokens": 8}, []),
        ({"kl": 0.5}, ["error"]),
        ({"kl": float("nan")}, ["error"]),
    ],
)
def test_the_limits(changes, severities):
    drafts = replace(Drafts(16_384, 0.78, 0.8, kl=0.05, model_kl=0.04), **changes)
    assert [finding.severity for finding in check_drafts(drafts, bits=8)] == severities
