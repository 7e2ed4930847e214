import socket

import pytest

from quant_pipeline.api import Options, Refusal, quantize
from quant_pipeline.cli.main import COMMANDS
from tests.assets.helpers import invoke, invoke_without_torch, json_lines
from tests.mock_hub import hub, model_files  # noqa: F401 (a fixture)


def assert_refused_once(done, said):
    assert done.exit_code == 2
    assert done.stderr.count("Refused") == 1
    assert said in done.stderr
    assert done.stdout == ""


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--format", "fp7"], "Choose from fp8, nvfp4"),
        (["--bits", "4"], "4.5"),
        (["--bits", "five"], "--bits can't be 'five'"),
        (["--engine", "vlm"], "vllm"),
        (["--format", "fp8,nvfp4", "--calibration", "/no/such.jsonl"], "/no/such.jsonl"),
        (["--engine", "trtllm", "--require-ran"], "QUANT_PIPELINE_ENGINE_TRTLLM"),
        (["--output", __file__], "is a file"),
    ],
)
def test_a_bad_request_gets_one_message(model, words, said):
    assert_refused_once(invoke("run", model, *words), said)


def test_a_mistyped_model_gets_one_message_for_all_formats(hub):  # noqa: F811
    assert_refused_once(invoke("run", "org/mdoel", "--format", "all"), "org/mdoel")


def test_a_gated_model_says_how_to_get_access(hub):  # noqa: F811
    hub.commit("org/gated", model_files(), gated=True)
    assert_refused_once(invoke("run", "org/gated"), "HF_TOKEN")


def test_a_refusal_is_json_too_and_imports_no_torch(model):
    done = invoke_without_torch("run", model, "--bits", "4", "--json")
    (line,) = json_lines(done.stdout)
    assert (done.returncode, line["status"], line["checkpoints"]) == (2, "refused", {})
    assert "4.5" in line["findings"][0]["message"] + line["findings"][0]["fix"]


def test_the_api_raises_what_the_command_prints(model):
    with pytest.raises(Refusal, match=r"4\.5"):
        quantize(model, "NVFP4", Options(bits=4))


def test_help_imports_no_torch():
    code = "from quant_pipeline.cli.main import COMMANDS, main\n"
    code += "[main([name, '--help'], standalone_mode=False) for name in COMMANDS]"
    done = invoke_without_torch("--help", before=code)
    assert done.returncode == 0
    assert done.stdout.count("Usage:") == len(COMMANDS) + 1


def test_the_ui_refuses_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert_refused_once(invoke("ui", "--port", listener.getsockname()[1]), "--port")
