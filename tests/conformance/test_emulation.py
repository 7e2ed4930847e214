"""The emulated vLLM as a judge: it passes healthy exports, and fails damaged ones by itself."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from quant_pipeline import api
from quant_pipeline.engines.contract import MODELOPT
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS
from quant_pipeline.formats.rounding import round_inputs
from quant_pipeline.inspector.checkpoint import status
from quant_pipeline.schema.request import Options
from quant_pipeline.serving import selection
from quant_pipeline.serving.launcher import Installation, find_installation, parse_launcher
from quant_pipeline.serving.server import ServerUnderTest
from tests.assets.conftest import quick, text  # noqa: F401
from tests.assets.helpers import as_flags, invoke, json_lines
from tests.conformance.emulation import (
    ENVIRONMENT,
    assert_matches_transformers,
    emulate,
    faults,
    listening_hosts,
    quick_server,
    tiny_model,
)
from tests.conformance.matrix import EXTRAS, FAULTS
from tests.inspector.test_other_tools import in_peers_environment
from tests.integer_layouts import publish
from tests.loadtest.exports import make_export
from tests.pairs import FULL_MATRIX, in_full_matrix
from tests.tiny_models import build_tiny_model

pytestmark = pytest.mark.slow
EVIDENCE = {"release": "0.35.0", "device": "cpu", "kernels": "torch in place of its GPU kernels"}


@pytest.fixture(scope="module")
def launcher():
    if not ENVIRONMENT.exists():
        pytest.skip("vLLM is not installed: run `make conformance`")
    with quick_server("vllm") as started:
        yield started


@pytest.fixture
def configured(launcher, monkeypatch):
    monkeypatch.setenv("QUANT_PIPELINE_ENGINE_VLLM", shlex.join(launcher.prefix))


@pytest.fixture
def serving_only_the_model(configured, monkeypatch):
    """A tiny model is much like its twin, and serving the twin would start vLLM twice more."""
    if not FULL_MATRIX:
        monkeypatch.setattr(Installation, "serves_twins", False)


def vllm_of(outcome):
    return outcome.facts["engines"]["vllm"]


def errors(findings):
    return {finding.rule for finding in findings if finding.severity == "error"}


@pytest.mark.parametrize(
    ("architecture", "format", "options"),
    [
        *EXTRAS,
        ("qwen2", "mxfp8", {"layout": MODELOPT}),
        ("qwen2", "fp8_dynamic", {"layout": MODELOPT}),
        ("llama", "fp8_block", {"layout": MODELOPT}),
        ("qwen3", "nvfp4a16", {"layout": MODELOPT, "layer": ["attention=fp8", "lm_head=fp8"]}),
        ("qwen3_moe", "mxfp4", {}),
        ("qwen3_5_multimodal", "fp8", {}),
        ("gemma3_multimodal", "mxfp8", {}),
        *in_full_matrix(("qwen3_moe", "int4_awq", {}), ("deepseek_v3", "mxfp8", {})),
    ],
)
def test_a_healthy_export_is_emulated(launcher, architecture, format, options, tmp_path):
    outcome = emulate(launcher, tmp_path, architecture, format, **options)
    engine = vllm_of(outcome)
    assert engine["verdict"] == "emulated", outcome.findings
    assert engine["evidence"] == EVIDENCE and "load" not in engine
    assert [finding.severity for finding in outcome.checks["serves_under_load"]] == ["unchecked"]


ROUND_AS_VLLM = """
import sys, torch
from quant_pipeline.serving.vllm_cpu import arithmetic
x, scale = torch.load(sys.argv[1])
torch.save(arithmetic.nvfp4_rounding(1 / scale)(x), sys.argv[1])
"""


def test_inputs_are_rounded_exactly_as_vllm_rounds_them(launcher, tmp_path):
    x = torch.randn(256, 512, generator=torch.Generator().manual_seed(0)).bfloat16()
    scale, file = torch.tensor(2.0**-8), tmp_path / "inputs.pt"
    torch.save((x, scale), file)
    subprocess.run([ENVIRONMENT / "bin/python", "-P", "-c", ROUND_AS_VLLM, file], check=True)
    server = ServerUnderTest(find_installation("vllm", launcher), Options(), ("cpu",), tmp_path)
    inputs = FORMATS["nvfp4"].inputs
    assert torch.equal(
        round_inputs(x, server.rounds(MODELOPT, FORMATS["nvfp4"]), scale), torch.load(file)
    )
    assert not torch.equal(round_inputs(x, inputs, scale), torch.load(file))


@pytest.mark.parametrize("fault", FAULTS)
def test_its_verdict_alone_fails_a_fault(launcher, fault, tmp_path):
    outcome = emulate(launcher, tmp_path, "qwen3_moe", "nvfp4", fault)
    assert vllm_of(outcome)["verdict"] == "failed"
    assert "engine-deviates" not in errors(outcome.findings)


def test_a_rotation_that_crashes_it_is_refused_by_the_rules_too(launcher, tmp_path):
    source = build_tiny_model("qwen3_5", tmp_path / "source")
    with pytest.raises(Refusal, match="rotated in_proj_qkv"):
        make_export(source, tmp_path, "fp8", engine=["vllm"], rotate=32)
    export = make_export(source, tmp_path, "fp8", rotate=32)
    assert errors(api.check(export.checkpoint, "vllm")) == {"engine-format"}
    outcome = export.load_test(tmp_path / "logs", {"vllm": launcher}, engine=["vllm"])
    assert vllm_of(outcome)["verdict"] == "failed"
    advised = emulate(
        launcher, tmp_path / "b", "qwen3_5", "fp8", rotate=32, exclude=["in_proj_qkv"]
    )
    assert vllm_of(advised)["verdict"] == "emulated", advised.findings


def test_one_rank_does_not_vouch_for_two(launcher, tmp_path):
    engine = vllm_of(emulate(launcher, tmp_path, "llama", "fp8", tp=2))
    assert engine["verdict"] == "emulated" and "--tp 2" in engine["unverified"]


def test_a_model_that_it_cannot_hold_gets_contract(launcher, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "EMULATION_BYTES", 2**60)
    engine = vllm_of(emulate(launcher, tmp_path, "llama", "fp8"))
    assert engine["verdict"] == "contract" and "of memory" in engine["how_to_run"]
    assert engine["evidence"] == {"release": "0.35.0", "device": None, "kernels": None}


def test_what_the_plugin_lacks_is_no_fault_of_the_export(launcher, tmp_path):
    outcome = emulate(launcher, tmp_path, "deepseek_v3", "fp8", kv_cache="fp8")
    assert vllm_of(outcome)["verdict"] == "contract"
    assert "emulation lacks" in outcome.checks["generates_with_default_options"][0].message


@pytest.mark.parametrize(
    ("architecture", "features"),
    [
        ("deepseek_v3", {}),  # Latent attention.
        ("gpt_oss", {}),  # Sinks, and experts with biases.
        ("gemma2", {"attn_logit_softcapping": 0.5}),
        ("granitemoehybrid", {}),  # Mamba-2.
        ("qwen3_5", {}),  # The gated delta rule.
    ],
)
def test_prompts_and_generation_match_transformers(launcher, architecture, features, tmp_path):
    source = tiny_model(architecture, tmp_path / "source", **features)
    server = ServerUnderTest(find_installation("vllm", launcher), Options(), ("cpu",), tmp_path)
    prompts = torch.randint(3, 320, (3, 20), generator=torch.Generator().manual_seed(0))
    body = {"prompt": prompts.tolist(), "max_tokens": 12, "ignore_eos": True, "seed": 0}
    with server.serving(source) as running:
        scores = server.score(running, source, prompts).view(3, -1)
        answers = running.post("/v1/completions", body | {"logprobs": 0, "return_token_ids": True})
    generated, their_scores = (
        torch.tensor([read(choice) for choice in answers["choices"]])
        for read in (lambda one: one["token_ids"], lambda one: one["logprobs"]["token_logprobs"])
    )
    assert_matches_transformers(source, prompts, scores, generated, their_scores)


def test_the_installed_environment_listens_on_loopback_alone(launcher, tmp_path):
    installed = find_installation("vllm", parse_launcher("vllm", str(ENVIRONMENT)))
    assert installed.emulated
    server = ServerUnderTest(installed, Options(), ("cpu",), tmp_path)
    with server.serving(build_tiny_model("llama", tmp_path / "source")):
        assert listening_hosts() == {"127.0.0.1"}


def test_a_run_is_emulated_from_its_twin_to_its_card(configured, quick, tmp_path):  # noqa: F811
    model = tiny_model("qwen3_moe", tmp_path / "model")
    words = (model, "--engine", "vllm", "--format", "fp8", *as_flags(quick), "--json")
    (plan,) = json_lines(invoke("plan", *words).stdout)
    expected = {"verdict": "emulated", "twin": "emulated", "evidence": EVIDENCE}
    assert expected.items() <= plan["engines"]["vllm"].items()

    (result,) = json_lines(invoke("run", *words).stdout)
    assert (result["status"], result["engines"]) == ("published", {"vllm": "emulated"})
    assert (result["evidence"], result["load"]) == ({"vllm": EVIDENCE}, {})
    for page in (Path(*result["checkpoints"].values(), "README.md"), Path(result["report"])):
        assert "emulated" in page.read_text() and EVIDENCE["kernels"] in page.read_text()

    for more in (["--require-ran"], ["--max-token-ms", 50], ["--compare-original"]):
        refused = invoke("run", *words, *more)
        assert refused.exit_code == 2 and "emulat" in refused.stderr


def test_an_engines_own_deviation_is_named_from_the_config_alone(configured, tmp_path):
    """vLLM's Qwen3 gives every layer the same window, whatever `layer_types` says."""
    (folder := tmp_path / "config").mkdir()
    (build_tiny_model("qwen3", tmp_path / "model") / "config.json").rename(folder / "config.json")
    done = invoke("plan", folder, "--engine", "vllm", "--format", "int4_awq", "--json")
    assert done.exit_code == 2
    assert [finding["rule"] for finding in json.loads(done.stdout)["findings"]] == [
        "engine-deviates"
    ]


PEERS = ["llama:fp8_dynamic", "llama:w4a16_asym", "qwen3_moe:fp8_block", "qwen3_moe:nvfp4a16"]
PEERS += in_full_matrix("llama:fp8_block", "llama:nvfp4a16", "qwen3_moe:fp8_dynamic")


@pytest.fixture(scope="module")
def strangers(launcher, tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    for architecture in ("llama", "qwen3_moe"):
        build_tiny_model(architecture, models / architecture, num_key_value_heads=4)
    build_tiny_model("llama", models / "narrow_heads")
    cases = [*PEERS, "narrow_heads:fp8_block", "llama:w8a8", "llama:w4a8"]
    return in_peers_environment("llm_compressor", models, tmp_path_factory, cases)


@pytest.mark.parametrize("case", PEERS)
def test_check_serves_a_strangers_checkpoint(configured, strangers, case):
    done = invoke("check", strangers[case].folder, "--engine", "vllm", "--deep", "--json")
    result = json.loads(done.stdout)
    assert (result["engines"], result["evidence"]) == ({"vllm": "emulated"}, {"vllm": EVIDENCE})


@pytest.mark.parametrize(("layout", "symmetric"), [("awq", False), *in_full_matrix(("gptq", True))])
def test_vllm_reads_an_integer_layout_as_we_do(configured, tmp_path, layout, symmetric):
    source = build_tiny_model("llama", tmp_path / "source")
    publish(source, tmp_path / layout, layout, symmetric=symmetric)
    done = invoke("check", tmp_path / layout, "--engine", "vllm", "--deep", "--json")
    assert json.loads(done.stdout)["engines"] == {"vllm": "emulated"}, done.stdout


def test_check_keeps_its_findings_when_another_release_is_installed(configured, strangers):
    findings = api.check(strangers["narrow_heads:fp8_block"].folder, "vllm@0.34.0", deep=True)
    assert errors(findings) == {"shard-groups"}
    assert any("0.35.0 is installed" in finding.message for finding in findings)


def test_the_rules_reject_the_partial_blocks_that_it_does(configured, strangers):
    findings = api.check(strangers["narrow_heads:fp8_block"].folder, "vllm", deep=True)
    subjects = {finding.subject for finding in findings if finding.rule == "shard-groups"}
    assert {"vllm", "model.layers.0.self_attn.k_proj"} <= subjects


def test_it_cannot_load_llm_compressors_unpacked_w4a8(configured, strangers):
    findings = api.check(strangers["llama:w4a8"].folder, "vllm", deep=True)
    said = [finding.message for finding in findings if finding.severity == "error"]
    assert any("only packed" in one for one in said) and any("vllm failed" in one for one in said)


def test_a_scheme_without_an_emulation_is_left_unchecked(configured, strangers):
    findings = api.check(strangers["llama:w8a8"].folder, "vllm", deep=True)
    assert status(findings) == "unchecked", findings
    assert any("emulation lacks" in finding.message for finding in findings)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_int4_weights_take_fp8_inputs(launcher, architecture, tmp_path):
    def with_fp8_inputs(config):
        inputs = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
        config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = inputs

    # vLLM's W4A8 experts need multiples of 256.
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256} if "moe" in architecture else {}
    source = build_tiny_model(architecture, tmp_path / "source", **sizes)
    export = make_export(source, tmp_path, "int4_awq", engine=["vllm"])
    w4a8 = export.damaged(tmp_path / "w4a8", config=with_fp8_inputs)
    agreement = vllm_of(w4a8.load_test(tmp_path / "logs", {"vllm": launcher}))["server_agreement"]
    assert 0.05 < agreement["distance"] < agreement["plan_error"] / 2


def test_check_reports_what_only_the_engine_can_tell(configured, tmp_path):
    source = build_tiny_model("qwen3", tmp_path / "source")
    export = make_export(source, tmp_path, "fp8", engine=["vllm"])
    assert status(api.check(export.checkpoint, "vllm", source=source)) == "passed"
    assert errors(api.check(export.checkpoint, "vllm", deep=True)) == {"answers-agree"}
    findings = api.check(export.checkpoint, "vllm", source=source, deep=True)
    assert errors(findings) == {"engine-deviates"}

    edits = faults(load_file(source / "model.safetensors"))["fused member unquantized"]
    findings = api.check(export.damaged(tmp_path / "x", **edits).checkpoint, "vllm", deep=True)
    (crash,) = (finding for finding in findings if finding.subject == "vllm")
    assert crash.rule == "fused-agree" and "log is in" in crash.fix
