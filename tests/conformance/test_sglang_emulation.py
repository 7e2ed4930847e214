"""SGLang serving on a CPU: it passes healthy exports, and fails what its loader can't see."""

import shlex
from pathlib import Path

import pytest
import torch

from quant_pipeline import api
from quant_pipeline.engines import sglang
from quant_pipeline.engines.contract import MODELOPT
from quant_pipeline.inspector.checkpoint import status
from quant_pipeline.loadtest import inspection, load_test
from quant_pipeline.schema.findings import Outcome, Served
from quant_pipeline.schema.request import Options
from quant_pipeline.serving.launcher import find_installation, parse_launcher
from quant_pipeline.serving.server import ServerUnderTest
from tests.assets.conftest import quick, text  # noqa: F401
from tests.assets.helpers import as_flags, invoke, json_lines
from tests.conformance.emulation import (
    ENVIRONMENTS,
    assert_matches_transformers,
    emulate,
    listening_hosts,
    quick_server,
    tiny_model,
)
from tests.loadtest.exports import make_export
from tests.pairs import in_full_matrix
from tests.tiny_models import build_tiny_model

pytestmark = pytest.mark.slow
EVIDENCE = {"release": "1.0.1", "device": "cpu", "kernels": "torch in place of its GPU kernels"}


@pytest.fixture(scope="module")
def launcher():
    if not ENVIRONMENTS["sglang"].exists():
        pytest.skip("SGLang is not installed: run `make conformance`")
    with quick_server("sglang") as started:
        yield started


@pytest.fixture
def configured(launcher, monkeypatch):
    monkeypatch.setenv("QUANT_PIPELINE_ENGINE_SGLANG", shlex.join(launcher.prefix))


@pytest.fixture
def loader_passes(monkeypatch):
    """Leave every judgement to the server. The probe would import SGLang again for each case."""
    passed = Outcome({"verdict": "loaded", "evidence": {}})
    for module in (load_test, inspection):
        monkeypatch.setattr(module, "try_loader", lambda *_, **__: passed)


@pytest.fixture
def serve(launcher, loader_passes, tmp_path):
    def verdict_and_findings(architecture, format, fault=None, **options):
        outcome = emulate(
            launcher, tmp_path, architecture, format, fault, engine="sglang", **options
        )
        return outcome.facts["engines"]["sglang"], outcome.findings

    return verdict_and_findings


# A model with experts has dense linear layers too.
@pytest.mark.parametrize(
    ("architecture", "format", "options"),
    [
        ("released glm4_moe", "nvfp4", {}),
        ("mixtral", "fp8_block", {"layer": ["attention=int4_awq"]}),
        ("released qwen3_5_moe", "mxfp4", {}),
        ("qwen3_moe", "nvfp4a16", {"layout": MODELOPT}),
        ("llama", "nvfp4", {"layout": MODELOPT, "kv_cache": "fp8", "layer": ["lm_head=fp8"]}),
        *in_full_matrix(
            *(("qwen3_moe", name, {}) for name in ("fp8_dynamic", "int4_awq", "nvfp4a16")),
            *(("qwen3_moe", name, {"layout": MODELOPT}) for name in ("fp8", "nvfp4", "mxfp8")),
            ("qwen3_moe", "w4a8", {"exclude": ["self_attn"]}),
            ("qwen2", "int4_awq", {}),
            ("gemma3", "fp8", {}),
            ("qwen3_next", "fp8_dynamic", {}),
            ("released qwen3_5", "nvfp4", {}),
            *(("released deepseek_v3", name, {}) for name in ("fp8", "fp8_block", "nvfp4")),
        ),
    ],
)
def test_a_healthy_export_is_emulated(serve, architecture, format, options):
    engine, findings = serve(architecture, format, **options)
    assert engine["verdict"] == "emulated", findings
    assert engine["evidence"] == EVIDENCE and "unrounded_agreement" in engine


def test_a_scale_that_the_loader_reads_as_stored_fails_if_it_is_wrong(serve):
    engine, findings = serve("llama", "nvfp4", "scale doubled")
    assert engine["verdict"] == "failed"
    assert {f.rule for f in findings if f.severity == "error"} == {"answers-agree"}


def test_sound_files_fail_if_the_command_picks_a_kernel_that_quantizes_more(serve, monkeypatch):
    """Without the flag that we print, SGLang quantizes the activations of weight-only experts."""
    monkeypatch.setattr(sglang, "_needs_marlin", lambda config: False)
    engine, _ = serve("qwen3_moe", "nvfp4a16", layout=MODELOPT)
    assert engine["verdict"] == "failed"
    exact = engine["unrounded_agreement"]
    assert exact["distance"] < exact["distance_limit"]


def test_a_model_that_it_gets_wrong_unquantized_is_only_loaded(launcher, loader_passes, tmp_path):
    """SGLang's Qwen3 has no sliding window."""
    source = build_tiny_model("qwen3", tmp_path / "source")
    export = make_export(source, tmp_path, "int4_awq", engine=["sglang"])
    outcome = export.load_test(tmp_path / "logs", {"sglang": launcher})
    engine = outcome.facts["engines"]["sglang"]
    assert outcome.passed and engine["verdict"] == "loaded"
    assert "even unquantized" in engine["unverified"]


def test_a_kernel_that_the_plugin_lacks_leaves_it_loaded(launcher, loader_passes, tmp_path):
    """The export is for vLLM, as a run for SGLang refuses this model's FP8 KV cache."""
    source = tiny_model("deepseek_v3", tmp_path / "source")
    export = make_export(source, tmp_path, "fp8_dynamic", engine=["vllm"], kv_cache="fp8")
    outcome = export.load_test(tmp_path / "logs", {"sglang": launcher}, engine=["sglang"])
    assert outcome.facts["engines"]["sglang"]["verdict"] == "loaded"
    assert any("emulation lacks" in finding.message for finding in outcome.findings)


def test_check_serves_a_checkpoint(configured, loader_passes, tmp_path):
    source = tiny_model("llama", tmp_path / "source")
    export = make_export(source, tmp_path, "mxfp4", engine=["sglang"])
    findings = api.check(export.checkpoint, "sglang", deep=True)
    assert status(findings) == "passed", findings
    assert [f.verdict for f in findings if isinstance(f, Served)] == ["emulated"]


def assert_generates_as_transformers(launcher, source, logs):
    server = ServerUnderTest(find_installation("sglang", launcher), Options(), ("cpu",), logs)
    prompts = torch.randint(3, 320, (3, 20), generator=torch.Generator().manual_seed(0))
    sampling = {"max_new_tokens": 12, "ignore_eos": True, "temperature": 0}
    body = {"input_ids": prompts.tolist(), "sampling_params": sampling, "return_logprob": True}
    with server.serving(source) as running:
        scores = server.score(running, source, prompts).view(3, -1)
        answers = [one["meta_info"] for one in running.post("/generate", body)]
        hosts = listening_hosts()
    generated_scores, generated = (
        torch.tensor([[token[field] for token in one["output_token_logprobs"]] for one in answers])
        for field in (0, 1)
    )
    assert_matches_transformers(source, prompts, scores, generated, generated_scores)
    return hosts


@pytest.mark.parametrize(
    ("architecture", "features"),
    [
        ("deepseek_v3", {}),  # Latent attention.
        *in_full_matrix(
            ("granitemoehybrid", {}),  # Mamba-2.
            ("gemma2", {"attn_logit_softcapping": 0.5}),
            ("gpt_oss", {}),  # Sinks, and experts with biases.
        ),
    ],
)
def test_prompts_and_generation_match_transformers(launcher, architecture, features, tmp_path):
    source = tiny_model(architecture, tmp_path / "source", **features)
    assert_generates_as_transformers(launcher, source, tmp_path)


def test_the_installed_environment_needs_only_avx2_and_loopback(launcher, tmp_path, monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    installed = parse_launcher("sglang", str(ENVIRONMENTS["sglang"]))
    source = tiny_model("qwen3_5", tmp_path / "source")  # The gated delta rule.
    assert assert_generates_as_transformers(installed, source, tmp_path) == {"127.0.0.1"}


def test_a_run_is_emulated_from_its_twin_to_its_card(configured, quick, tmp_path):  # noqa: F811
    model = tiny_model("qwen3_moe", tmp_path / "model")
    words = ("--engine", "sglang", "--format", "fp8", "--gpu", "b200", *as_flags(quick), "--json")
    (result,) = json_lines(invoke("run", model, *words).stdout)
    assert (result["status"], result["engines"]) == ("published", {"sglang": "emulated"})
    assert (result["evidence"], result["load"]) == ({"sglang": EVIDENCE}, {})
    card = Path(*result["checkpoints"].values(), "README.md").read_text()
    assert "emulated" in card and "python3 -m sglang.launch_server" in card
