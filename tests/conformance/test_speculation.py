"""The emulated vLLM with speculative decoding on, whose MTP layer is compared with ours."""

from pathlib import Path

import pytest

from quant_pipeline import api
from quant_pipeline.engines.contract import MODELOPT
from quant_pipeline.preflight.rehearsal.rehearse import rehearse
from quant_pipeline.schema.request import Options, Request
from quant_pipeline.serving.launcher import find_installation
from quant_pipeline.serving.server import ServerUnderTest
from tests.conformance.test_emulation import configured, launcher, serving_only_the_model  # noqa: F401
from tests.loadtest.exports import make_export
from tests.mtp_models import build_drafting_model
from tests.pairs import in_full_matrix
from tests.preflight.rehearsal.helpers import text_file

pytestmark = pytest.mark.slow


def speculating(tokens):
    return [f'--speculative-config {{"method": "mtp", "num_speculative_tokens": {tokens}}}']


@pytest.mark.usefixtures("serving_only_the_model")
def test_a_run_serves_and_prints_the_speculating_command(tmp_path):
    source = build_drafting_model("qwen3_5", tmp_path / "source")
    data = {"calibration": [text_file(tmp_path)], "samples": 8, "length": 64}
    options = api.Options(engine=["vllm"], engine_arg=speculating(2), method="rtn", **data)
    result = api.quantize(source, "fp8", options, store=tmp_path / "store")
    assert result.engines == {"vllm": "emulated"}, result.findings
    assert result.status == "published" and "--speculative-config" in result.serve["vllm"]
    assert 0.4 < result.draft_agreement <= result.original_draft_agreement + 0.05
    report = Path(result.report).read_text()
    assert f"{result.draft_agreement:.1%}" in report and "tokens per draft" in report


@pytest.mark.parametrize(
    ("model_type", "format", "options"),
    [
        ("glm4_moe", "fp8", {"layer": ["mtp=fp8_dynamic", "mtp.experts=nvfp4"]}),
        *in_full_matrix(
            ("glm4_moe", "nvfp4", {"kv_cache": "fp8"}),
            ("glm4_moe", "nvfp4", {"layout": MODELOPT, "layer": ["mtp=nvfp4"]}),
            ("glm4_moe", "fp8", {"layer": ["lm_head=fp8"]}),
            ("deepseek_v3", "fp8_dynamic", {"layer": ["mtp=fp8_dynamic"]}),
            ("deepseek_v3", "nvfp4", {"layout": MODELOPT}),
            ("qwen3_5", "int4_awq", {"layer": ["mtp=int4_awq"]}),
            ("qwen3_5_moe", "fp8", {"kv_cache": "fp8", "layer": ["lm_head=fp8"]}),
            ("qwen3_5_moe", "fp8", {"layout": MODELOPT, "layer": ["mtp.experts=nvfp4"]}),
        ),
    ],
)
def test_vllm_drafts_what_we_do(launcher, model_type, format, options, tmp_path):  # noqa: F811
    source = build_drafting_model(model_type, tmp_path / "source", hidden_share=0.2)
    export = make_export(source, tmp_path, format, engine=["vllm"], **options)
    outcome = export.load_test(tmp_path / "logs", {"vllm": launcher}, engine_arg=speculating(1))
    engine = outcome.facts["engines"]["vllm"]
    print(
        model_type,
        format,
        options,
        {k: v for k, v in (outcome.facts | engine).items() if "draft" in k},
    )
    assert engine["verdict"] == "emulated" and outcome.passed, outcome.findings
    assert engine["draft_distance"]["distance"] < 0.04 and engine["accepted_per_draft"] > 0.1


def test_a_draft_that_only_the_engine_gets_wrong_fails(launcher, tmp_path):  # noqa: F811
    """vLLM reads its draft model from another folder, so our files and its answers are right."""
    source = build_drafting_model("glm4_moe", tmp_path / "source")
    export = make_export(source, tmp_path, "fp8_dynamic", engine=["vllm"])

    def rescale(tensors):
        tensors["model.layers.2.hnorm.weight"] *= 3

    other = export.damaged(tmp_path / "other", rescale).checkpoint
    words = [*speculating(1), f"--spec-model {other}"]
    outcome = export.load_test(tmp_path / "logs", {"vllm": launcher}, engine_arg=words)
    (error,) = [finding for finding in outcome.findings if finding.severity == "error"]
    assert "draft" in error.message and outcome.facts["engines"]["vllm"]["verdict"] == "failed"


@pytest.mark.parametrize("model_type", in_full_matrix("qwen3_5", "glm4_moe"))
def test_speculation_changes_no_answer(launcher, model_type, tmp_path):  # noqa: F811
    source, answers = build_drafting_model(model_type, tmp_path / "source"), []
    body = {"model": str(source), "prompt": [[5, 9, 200], [7] * 40], "max_tokens": 24}
    for words in ([], speculating(3)):
        installed = find_installation("vllm", launcher)
        server = ServerUnderTest(installed, Options(engine_arg=words), ("cpu",), tmp_path)
        with server.serving(source) as running:
            reply = running.post("/v1/completions", body | {"temperature": 0, "ignore_eos": True})
        answers.append([choice["text"] for choice in reply["choices"]])
    assert answers[0] == answers[1]


@pytest.mark.parametrize("model_type", in_full_matrix("qwen3_5_moe", "glm4_moe"))
def test_the_twin_is_served_with_its_mtp_layer(launcher, model_type, tmp_path):  # noqa: F811
    source = build_drafting_model(model_type, tmp_path / "source")
    options = {"engine": ["vllm"], "engine_arg": speculating(2), "layer": ["mtp=fp8"]}
    request = Request(model="m", revision="r", format="fp8", method="rtn", **options)
    outcome = rehearse(request, source, tmp_path, "cpu", {"vllm": launcher})
    assert outcome.passed and "draft_distance" in outcome.facts["engines"]["vllm"], outcome
