"""vLLM and SGLang serve the deployment: its adapters, its context, its arguments and its ranks."""

from dataclasses import replace

import pytest

from quant_pipeline.loadtest import on_server
from tests.conformance.emulation import ENVIRONMENTS, quick_server, tiny_model
from tests.loadtest.exports import make_export
from tests.lora import build_adapter
from tests.pairs import in_full_matrix

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["vllm", *in_full_matrix("sglang")])
def launchers(request):
    if not ENVIRONMENTS[request.param].exists():
        pytest.skip("The engine is not installed: run `make conformance`")
    with quick_server(request.param) as started:
        yield {request.param: started}


def adapted(launchers, folder, architecture, format, **options):
    source = tiny_model(architecture, folder / "source", max_position_embeddings=2048)
    adapter = build_adapter(source, folder / "sql", only=lambda x: not x.kept and x.expert is None)
    return make_export(source, folder, format, engine=[*launchers], adapter=[adapter], **options)


def errors(outcome):
    return [finding for finding in outcome.findings if finding.severity == "error"]


@pytest.mark.parametrize(
    ("architecture", "format", "options"),
    [
        ("llama", "int4_awq", {"fold": True}),
        ("qwen3_moe", "nvfp4", {"context": 1536, "engine_arg": "--tool-call-parser hermes"}),
    ],
)
def test_an_adapter_is_served(launchers, architecture, format, options, tmp_path):
    export = adapted(launchers, tmp_path, architecture, format, **options)
    outcome = export.load_test(tmp_path / "logs", launchers)
    (engine,) = outcome.facts["engines"].values()
    assert engine["verdict"] == "emulated" and engine["served_adapters"], outcome.findings
    assert outcome.passed


def test_a_server_with_another_adapter_fails(launchers, tmp_path, monkeypatch):
    export = adapted(launchers, tmp_path, "llama", "nvfp4")
    idle = build_adapter(export.source, tmp_path / "other/sql", strength=0)
    launch = on_server.ServerUnderTest._launch

    def with_idle_adapter(server, folder):
        (served,) = (found := launch(server, folder)).adapters
        return replace(found, adapters=[served._replace(path=str(idle))])

    monkeypatch.setattr(on_server.ServerUnderTest, "_launch", with_idle_adapter)
    (error,) = errors(export.load_test(tmp_path / "logs", launchers))
    assert "With the adapter sql" in error.message


@pytest.mark.parametrize("argument", ["--tool-call-parser hremes", *in_full_matrix("--nonsense")])
def test_a_mistyped_argument_fails_the_rehearsal(launchers, argument, tmp_path):
    source = tiny_model("llama", tmp_path / "source")
    arguments = ["--enable-auto-tool-choice"] * ("vllm" in launchers) + [argument]
    export = make_export(source, tmp_path, "fp8", engine=[*launchers], engine_arg=arguments)
    (error,) = errors(export.load_test(tmp_path / "logs", launchers, rehearsal=True))
    assert error.rule == "engine-arguments" and argument.split()[-1] in error.message
