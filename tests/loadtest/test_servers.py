"""The whole load test against `transformers serve`, and against servers that misbehave."""

import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from quant_pipeline.assets.metadata import table
from quant_pipeline.engines.engine import SERVERS
from quant_pipeline.loadtest.inputs import EngineTestSetup
from quant_pipeline.loadtest.transient import may_pass_again, server_crashed
from quant_pipeline.schema import rules
from quant_pipeline.serving.launcher import Launcher
from tests.loadtest.exports import scale_weights
from tests.loadtest.faults import faulty, leftovers

HERE = Launcher(environment=Path(sys.prefix))
# Scores prompts with the bare loader, in the place of an engine that needs a GPU.
PROBE = """
import json, sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokens = torch.tensor(json.loads(sys.argv[2]))
scores = model(tokens).logits[:, :-1].float().log_softmax(-1).gather(2, tokens[:, 1:, None])
print("\\nprobe result:", json.dumps(scores[..., 0].tolist()))
"""


def servers_left():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if "--port" in child.cmdline()]


@pytest.mark.slow
def test_transformers_serve_gives_figures_and_a_speed_up(exported, tmp_path):
    outcome = exported("fp8").load_test(tmp_path, compare_original=True, max_first_token_ms=1e-3)
    engine = outcome.facts["engines"]["transformers"]
    assert engine["verdict"] == "ran"
    assert engine["server_agreement"]["measure"] == "regret"
    for figures in (engine["load"], engine["original_load"]):
        assert [(level["concurrency"], level["errors"]) for level in figures] == [
            (1, 0),
            (4, 0),
            (16, 0),
        ]
    assert engine["speed_up"] > 0
    assert {f.rule for f in outcome.findings if f.severity == "error"} == {"load-limit"}
    assert not servers_left()


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1, 16])
def test_prompt_log_probabilities_from_a_probe(exported, factor, tmp_path, monkeypatch):
    def probe(launch, prompts):
        return ["python3", "-c", PROBE, launch.checkpoint, str(prompts)]

    monkeypatch.setitem(SERVERS, "vllm", replace(SERVERS["transformers"], probe=probe))
    edit = scale_weights("model.layers.0.mlp.down_proj", factor)
    export = exported("nvfp4").damaged(tmp_path / "x", edit)
    outcome = export.load_test(tmp_path, {"vllm": HERE}, engine=["vllm"], concurrency=[1])
    engine = outcome.facts["engines"]["vllm"]
    assert engine["server_agreement"]["measure"] == "log_probability"
    assert engine["verdict"] == ("ran" if factor == 1 else "failed")


@pytest.mark.parametrize(
    ("engine", "fault", "rule"),
    [
        ("vllm", "crash", "shard-groups"),
        ("sglang", "garbage", "first-forward"),
        ("trtllm", "half-stream", "first-forward"),
    ],
)
def test_a_failing_server_becomes_a_finding(exported, engine, fault, rule, tmp_path, monkeypatch):
    server = replace(
        SERVERS[engine],
        package="transformers",
        serve=lambda *_: faulty(fault, tmp_path),
        loader=None,
    )
    monkeypatch.setitem(SERVERS, engine, server)
    export = replace(exported("fp8"), layout="modelopt") if engine == "trtllm" else exported("fp8")
    outcome = export.load_test(tmp_path, {engine: HERE}, engine=[engine])
    assert outcome.facts["engines"][engine]["verdict"] == "failed"
    assert [f.rule for f in outcome.findings if f.severity == "error"] == [rule]
    assert may_pass_again(outcome)
    assert (tmp_path / f"{engine}-server.log").is_file()
    assert not leftovers(tmp_path)


def test_a_server_that_fails_on_any_twin_is_tried_again(exported, tmp_path, monkeypatch):
    broken = replace(
        SERVERS["vllm"],
        package="transformers",
        serve=lambda *_: [sys.executable, "-c", "import libcudart"],
    )
    monkeypatch.setitem(SERVERS, "vllm", broken)
    outcome = exported("fp8").load_test(tmp_path, {"vllm": HERE}, rehearsal=True, engine=["vllm"])
    assert outcome.passed and outcome.facts["engines"]["vllm"]["verdict"] == "contract"
    assert server_crashed(outcome) and may_pass_again(outcome)
    (engine,) = outcome.facts["engines"].values()
    assert "crashed on this model even when it was unquantized" in engine["unverified"]


@pytest.fixture
def dies_under_load(tmp_path, monkeypatch):
    server = replace(SERVERS["transformers"], serve=lambda *_: faulty("crash-under-load", tmp_path))
    monkeypatch.setitem(SERVERS, "vllm", server)


def test_a_death_under_load_is_explained(exported, dies_under_load, tmp_path):
    outcome = exported("fp8").load_test(tmp_path, {"vllm": HERE}, engine=["vllm"])
    found = {finding.rule: finding.message for finding in outcome.checks["serves_under_load"]}
    assert "at 4 concurrent" in found["load-errors"]
    assert "CUDA out of memory" in found[rules.RESOURCES.id]
    # The fake's answers disagree too. A repaired server gets another try.
    assert outcome.checks["agrees_with_reference"] and may_pass_again(outcome)
    levels = outcome.facts["engines"]["vllm"]["load"]
    assert [record.data["errors"] for record in table(levels).records] == [0, 4]
    assert not leftovers(tmp_path)


@pytest.mark.parametrize(("capability", "weight_only"), [("9.0", True), ("10.0", False)])
def test_a_silent_weight_only_fallback_is_noted(
    exported, dies_under_load, capability, weight_only, tmp_path, monkeypatch
):
    monkeypatch.setattr(EngineTestSetup, "compute_capability", capability)
    outcome = exported("mxfp4").load_test(tmp_path, {"vllm": HERE}, engine=["vllm"])
    assert outcome.facts["engines"]["vllm"].get("weight_only", False) == weight_only


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_the_embedded_engine_on_cuda(exported, tmp_path):
    outcome = exported("nvfp4").load_test(tmp_path, device="cuda:0")
    assert outcome.passed
    assert outcome.facts["engines"]["transformers"]["verdict"] == "ran"
