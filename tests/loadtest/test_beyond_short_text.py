"""Damage that KL on short, ordinary text can't see: to long sequences, and to tool calls."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from quant_pipeline.loadtest import long_context
from quant_pipeline.loadtest.long_context import kl_by_position
from quant_pipeline.loadtest.tool_calls import judge_calls
from tests.loadtest.exports import make_export
from tests.scripted_model import break_calls, build_calling_model
from tests.tiny_models import build_tiny_model

# The width of a head, and its rotary channel that turns by about two radians in 1,024 positions.
HEAD, SLOW = 32, 11


def found(outcome, severity="error"):
    return [finding.rule for finding in outcome.findings if finding.severity == severity]


@pytest.fixture(scope="module")
def with_large_keys(tmp_path_factory):
    """Like Qwen2, it prefers near tokens through a large key in a slow rotary channel."""
    folder = tmp_path_factory.mktemp("keys")
    sizes = {"max_position_embeddings": 1024, "tie_word_embeddings": False}
    source = build_tiny_model("qwen2", folder / "source", **sizes)
    weights = {name: t.clone() for name, t in load_file(source / "model.safetensors").items()}
    for layer in range(2):
        for projection, size in (("q_proj", 0.25), ("k_proj", 256)):
            name = f"model.layers.{layer}.self_attn.{projection}"
            weights[f"{name}.weight"].view(-1, HEAD, 128)[:, [SLOW, SLOW + HEAD // 2]] = 0
            weights[f"{name}.bias"].view(-1, HEAD)[:, [SLOW, SLOW + HEAD // 2]] = 0
            weights[f"{name}.bias"].view(-1, HEAD)[:, SLOW] = size
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    return make_export(source, folder, "fp8", kv_cache="fp8", engine=["trtllm"])


def clip_keys(tensors):
    for name in (name for name in tensors if name.endswith("k_scale")):
        tensors[name] /= 16


def test_a_kv_cache_scale_that_harms_only_long_sequences_is_caught(with_large_keys, tmp_path):
    healthy = with_large_keys.load_test(tmp_path / "healthy", context=1024)
    assert healthy.passed and healthy.facts["kl_by_position"][-1]["end"] == 1024

    damaged = with_large_keys.damaged(tmp_path / "damaged", clip_keys)
    outcome = damaged.load_test(tmp_path / "logs", context=1024)
    assert found(outcome) == ["long-context"]
    before, after = (one.facts["kl_by_position"][-1] for one in (healthy, outcome))
    assert after["short_kl"] < 1.5 * before["short_kl"] and after["kl"] > 5 * before["kl"]


def test_a_sequence_that_does_not_fit_is_shortened_and_reported(
    with_large_keys, tmp_path, monkeypatch
):
    measure = long_context._measure

    def with_little_memory(setup, tokens, checkpoint):
        if len(tokens) > 128:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return measure(setup, tokens, checkpoint)

    monkeypatch.setattr(long_context, "_measure", with_little_memory)
    outcome = with_large_keys.load_test(tmp_path)
    (finding,) = (finding for finding in outcome.findings if finding.rule == "long-context")
    assert finding.severity == "unchecked" and "256 tokens" in finding.message
    assert outcome.facts["kl_by_position"][-1]["end"] == 128


def test_positions_are_grouped_in_ranges_that_double():
    positions = torch.arange(128, 600)
    assert kl_by_position((positions >= 256).float(), positions, 600) == [
        {"start": 128, "end": 256, "kl": 0},
        {"start": 256, "end": 600, "kl": 1},
    ]


@pytest.mark.slow
def test_an_export_that_breaks_only_tool_calls_is_caught(tmp_path):
    export = make_export(build_calling_model(tmp_path / "source"), tmp_path, "fp8")
    healthy = export.load_test(tmp_path / "healthy")
    calls = {"calls": 8, "parse": 1, "same_function": 1, "against": "original"}
    assert healthy.passed and healthy.facts["engines"]["transformers"]["tool_calls"] == calls

    outcome = export.damaged(tmp_path / "damaged", break_calls).load_test(tmp_path / "logs")
    assert found(outcome) == ["tool-calls"]
    assert outcome.facts["engines"]["transformers"]["tool_calls"]["parse"] == 0


@pytest.mark.parametrize(
    ("calls", "parse", "same", "severities"),
    [
        (["a"] * 60 + [None] * 4, 60, 60, []),
        (["a"] * 56 + ["b"] * 8, 64, 56, ["warning"]),
        (["a"] * 50 + ["b"] * 7 + [None] * 7, 57, 50, ["error"]),
    ],
)
def test_calls_are_judged_where_the_original_makes_one(calls, parse, same, severities):
    outcome = judge_calls("vllm", ["a"] * 64 + [None] * 9, calls + [None] * 9)
    facts = outcome.facts["tool_calls"]
    assert (facts["calls"], facts["parse"], facts["same_function"]) == (64, parse / 64, same / 64)
    assert [finding.severity for finding in outcome.findings] == severities
