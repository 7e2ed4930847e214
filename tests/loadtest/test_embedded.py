"""The embedded engine passes healthy exports, and catches the faults that only an engine shows."""

import json
import subprocess
import sys

import psutil
import pytest

from quant_pipeline.checkpoint.files import read_headers
from quant_pipeline.devices.memory import Memory
from quant_pipeline.formats import FORMATS
from quant_pipeline.loadtest.transient import may_pass_again
from quant_pipeline.schema.steps import LOAD_TEST
from quant_pipeline.serving.embedded import capacity
from quant_pipeline.serving.embedded.fresh_process import fresh_process
from quant_pipeline.serving.logs import EngineFailure
from tests.loadtest.exports import make_export, scale_weights
from tests.pairs import pairs
from tests.tiny_models import build_tiny_model

pytestmark = pytest.mark.usefixtures("light_runs")
DOWN = "model.layers.0.mlp.down_proj"


def errors(outcome):
    return {
        (check, finding.rule)
        for check, findings in outcome.checks.items()
        for finding in findings
        if finding.severity == "error"
    }


@pytest.mark.parametrize("format", FORMATS)
def test_a_healthy_export_runs(exported, format, tmp_path):
    outcome = exported(format).load_test(tmp_path)
    assert not errors(outcome)
    assert outcome.checks.keys() == LOAD_TEST.checks.keys()
    facts = json.loads(json.dumps(outcome.facts))
    engine = facts["engines"]["transformers"]
    assert (engine["verdict"], facts["quality_from"]) == ("ran", "transformers")
    assert facts["quality"]["kl"] == pytest.approx(facts["simulated_kl"], rel=0.2)
    assert all(sample["original"] and sample["quantized"] for sample in engine["samples"])
    assert 0 < facts["layer_error"][0] < facts["layer_error"][1] < 1
    assert engine["original_distance"] < 1e-4
    runs_in_any_dtype = format.startswith("fp8") or format in ("int4_awq", "w4a8")
    assert [*engine["failing_dtypes"]] == ([] if runs_in_any_dtype else ["float16", "float32"])


@pytest.mark.parametrize(("format", "dtype"), pairs(["mxfp4", "mxfp8"], ["float16", "float32"]))
def test_mx_exports_generate_by_default_from_any_source_dtype(exported, format, dtype, tmp_path):
    outcome = exported(format, dtype=dtype).load_test(tmp_path, rehearsal=True)
    assert not errors(outcome)
    assert outcome.facts["engines"]["transformers"]["dtype"] == "bfloat16"


@pytest.mark.plants("first-forward")
def test_auto_round_1657_is_caught(exported, tmp_path):
    """There the config kept the source's float32, in which the loader can't run MX formats."""
    export = exported("mxfp8").damaged(tmp_path / "x", config=lambda c: c.update(dtype="float32"))
    outcome = export.load_test(tmp_path)
    assert errors(outcome) == {("generates_with_default_options", "first-forward")}
    assert "dtype" in outcome.checks["generates_with_default_options"][0].message
    assert outcome.facts["engines"]["transformers"]["verdict"] == "failed"


@pytest.mark.plants("scales-consumed")
def test_a_loader_that_discards_the_scales_is_caught(exported, tmp_path):
    def relabel(config):
        config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "FP8"}

    outcome = exported("fp8").damaged(tmp_path / "x", config=relabel).load_test(tmp_path)
    findings = outcome.checks["loads_every_tensor"]
    assert ("loads_every_tensor", "scales-consumed") in errors(outcome)
    assert any(finding.subject.endswith("_scale") for finding in findings)
    assert any("Unknown quantization type" in finding.message for finding in findings)


def test_a_missing_tensor_is_named(exported, tmp_path):
    export = exported("fp8").damaged(tmp_path / "x", lambda t: t.pop("model.norm.weight"))
    findings = export.load_test(tmp_path, rehearsal=True).checks["loads_every_tensor"]
    assert [(f.rule, f.subject) for f in findings] == [("weights-kept", "model.norm.weight")]


@pytest.mark.plants("answers-agree")
@pytest.mark.parametrize("format", FORMATS)
def test_one_scale_times_16_is_caught(exported, format, tmp_path):
    export = exported(format).damaged(tmp_path / "x", scale_weights(DOWN, 16))
    outcome = export.load_test(tmp_path, rehearsal=True)
    assert errors(outcome) == {("agrees_with_reference", "answers-agree")}


def test_a_fault_smaller_than_the_rounding_noise_is_caught(exported, tmp_path):
    edit = scale_weights("model.layers.1.self_attn.v_proj", 2)
    outcome = exported("mxfp4").damaged(tmp_path / "x", edit).load_test(tmp_path, rehearsal=True)
    assert any("other weights" in f.message for f in outcome.checks["agrees_with_reference"])


def test_quantizing_other_weights_than_the_engine_loads_is_caught(tmp_path, monkeypatch):
    """Our reader is made to take an older model's, so that all of our own figures agree."""
    source = build_tiny_model("llama", tmp_path / "source")
    older = read_headers(build_tiny_model("llama", tmp_path / "older", seed=1))
    for reader in ("models.source", "export.checkpoint"):
        monkeypatch.setattr(f"quant_pipeline.{reader}.plain_headers", lambda _: dict(older))
    outcome = make_export(source, tmp_path, "fp8").load_test(tmp_path / "out", rehearsal=True)
    (error,) = (finding for finding in outcome.findings if finding.severity == "error")
    assert (error.rule, error.subject) == ("answers-agree", "the original")
    assert not may_pass_again(outcome)


def test_a_wrong_activation_scale_is_caught(exported, tmp_path):
    export = exported("fp8").damaged(tmp_path / "x", lambda t: t[f"{DOWN}.input_scale"].div_(256))
    assert errors(export.load_test(tmp_path, rehearsal=True)) == {
        ("agrees_with_reference", "answers-agree")
    }


def test_rotations_are_applied_and_their_loss_is_caught(exported, tmp_path):
    export = exported("nvfp4", "qwen3", engines="transformers,vllm", rotate=32)
    outcome = export.load_test(tmp_path, rehearsal=True)
    assert not errors(outcome)
    # The test applied the rotation, which a user's `from_pretrained` would not.
    facts = outcome.facts["engines"]["transformers"]
    assert (facts["verdict"], facts["serve_command"]) == ("contract", "")
    assert "ignores this checkpoint's rotation" in facts["unverified"]
    lost = export.damaged(
        tmp_path / "x", config=lambda c: c["quantization_config"].pop("transform_config")
    )
    assert not lost.load_test(tmp_path, rehearsal=True).passed


def test_cache_scales_count_in_the_quality(exported, tmp_path):
    plain, cached = (
        export.load_test(tmp_path, rehearsal=True)
        for export in (exported("fp8"), exported("fp8", kv_cache="fp8"))
    )
    assert cached.passed
    assert cached.facts["quality"]["kl"] > plain.facts["quality"]["kl"]
    assert cached.facts["simulated_kl"] > plain.facts["simulated_kl"]


def test_experts_that_run_weight_only_are_noted(exported, tmp_path):
    outcome = exported("fp8", "qwen3_moe").load_test(tmp_path, rehearsal=True)
    assert outcome.passed
    assert "weight-only" in outcome.checks["loads_every_tensor"][0].message


def test_max_kl_is_enforced_on_the_export(exported, tmp_path):
    outcome = exported("fp8").load_test(tmp_path, max_kl=1e-4)
    assert errors(outcome) == {("within_quality_limit", "quality-limit")}
    assert not may_pass_again(outcome)


def test_a_model_too_large_gets_contract(exported, tmp_path, monkeypatch):
    monkeypatch.setattr(capacity, "device_memory", lambda _: Memory(2**30, 0))
    outcome = exported("nvfp4").load_test(tmp_path)
    assert outcome.passed
    assert outcome.facts["engines"]["transformers"]["verdict"] == "contract"
    assert outcome.facts["quality_from"] == "simulation"
    assert outcome.facts["quality"]["kl"] == outcome.facts["simulated_kl"] > 0
    required = exported("nvfp4").load_test(tmp_path, require_ran=True)
    assert errors(required) == {("required_engines_ran", "engine-ran")}


def test_an_engine_that_is_not_configured_gets_contract(exported, tmp_path):
    """ModelOpt's mxfp4 has 8-bit activations, so it has a quality of its own."""
    facts = exported("mxfp4", engines="trtllm", layout="modelopt").load_test(tmp_path).facts
    engine = facts["engines"]["trtllm"]
    assert (engine["verdict"], engine["layout"]) == ("contract", "modelopt")
    assert "QUANT_PIPELINE_ENGINE_TRTLLM" in engine["how_to_run"]
    assert engine["quality"]["kl"] < facts["quality"]["kl"]


def test_a_workaround_is_unverified_until_it_has_run(exported, tmp_path):
    export = exported("int4_awq", "qwen3_5")
    for engine, labelled in (("trtllm@1.3.0rc15", True), ("trtllm", False)):
        facts = export.load_test(tmp_path, engine=[engine], rehearsal=True).facts
        assert ("unverified" in facts["engines"]["trtllm"]) == labelled


def test_the_verdict_of_an_unread_release_is_labelled(exported, tmp_path):
    outcome = exported("int4_awq", "qwen3_5").load_test(
        tmp_path, engine=["vllm@0.13.0"], rehearsal=True
    )
    assert "were not read" in outcome.facts["engines"]["vllm"]["unverified"]


def test_each_process_is_new_and_its_death_is_reported(tmp_path):
    with fresh_process(tmp_path / "log") as process:
        first = psutil.Process(process.call("start", threads=1))
    assert not first.is_running()
    with fresh_process(tmp_path / "log") as process:
        psutil.Process(process.call("start", threads=1)).kill()
        with pytest.raises(EngineFailure, match="died"):
            process.call("stop_rounding")


@pytest.mark.slow
def test_kill_9_of_the_run_ends_the_embedded_engine(tmp_path):
    script = (
        "import os, pathlib, signal, sys, time\n"
        "from quant_pipeline.serving.embedded.fresh_process import fresh_process\n"
        "with fresh_process(pathlib.Path(sys.argv[1])) as process:\n"
        "    os.kill(process.call('start', threads=1), signal.SIGSTOP)\n"
        "    print('ready', flush=True)\n"
        "    time.sleep(3600)\n"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, str(tmp_path / "log")], stdout=subprocess.PIPE
    ) as run:
        assert run.stdout.readline() == b"ready\n"
        started = psutil.Process(run.pid).children(recursive=True)
        run.kill()
    assert len(started) == 2
    assert not psutil.wait_procs(started, timeout=120)[1]
