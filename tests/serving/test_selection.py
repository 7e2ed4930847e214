import shlex
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from quant_pipeline.engines.engine import SERVERS
from quant_pipeline.engines.server import Launch
from quant_pipeline.errors import Refusal
from quant_pipeline.resources.engines import EnginesResource
from quant_pipeline.schema.request import Options
from quant_pipeline.serving import server
from quant_pipeline.serving.launcher import Launcher, parse_launcher
from quant_pipeline.serving.selection import (
    engine_identity,
    how_to_run,
    launcher_for,
    serve_command,
    with_checkpoint,
)
from tests.preflight.rehearsal.helpers import LLAMA_8B, config_only

HYBRIDS = [
    {"text_config": {"layer_types": ["linear_attention", "full_attention"]}},
    {"hybrid_override_pattern": "M*", "mamba_num_heads": 64},
    {"linear_attn_config": {"kda_layers": [1]}},
    {"layer_types": ["conv", "full_attention"], "conv_L_cache": 3},
]


@pytest.fixture
def command_for(tmp_path):
    def command(engine, checkpoint, **options):
        folder = config_only(tmp_path, LLAMA_8B)
        return with_checkpoint(serve_command(engine, folder, Options(**options)), checkpoint)

    return command


def with_package(folder, name, version):
    """A command prefix under which a package of that version appears to be installed."""
    metadata = folder / version / f"{name}-{version}.dist-info" / "METADATA"
    metadata.parent.mkdir(parents=True)
    metadata.write_text(f"Name: {name}\nVersion: {version}\n")
    prefix = ["env", f"PYTHONPATH={folder / version}", f"PATH={sys.prefix}/bin:/usr/bin:/bin"]
    return parse_launcher(name, shlex.join([*prefix, "TOKEN=secret"]))


@pytest.mark.parametrize("text", [sys.prefix, f"{sys.prefix}/bin/python", f" {sys.prefix}/ "])
def test_an_environment_runs_its_own_programs(text):
    script = "import os, sys; print(sys.prefix, os.environ['WORDS'])"
    command = parse_launcher("vllm", text).command(["python3", "-c", script], {"WORDS": "a; b"})
    assert subprocess.check_output(command, text=True) == f"{sys.prefix} a; b\n"


@pytest.mark.parametrize(
    "text", ["/no/such/environment", "/dev", "docker run 'unclosed", "x" * 5000]
)
def test_a_bad_launcher_is_refused(text):
    with pytest.raises(Refusal, match="QUANT_PIPELINE_ENGINE_VLLM"):
        parse_launcher("vllm", text)


def test_the_resource_reads_variables_and_its_config_wins(monkeypatch):
    for engine in SERVERS:
        monkeypatch.setenv(f"QUANT_PIPELINE_ENGINE_{engine.upper()}", "")
    monkeypatch.setenv("QUANT_PIPELINE_ENGINE_VLLM", "env A=1")
    monkeypatch.setenv("QUANT_PIPELINE_ENGINE_SGLANG", "env A=1")
    assert EnginesResource(environments={"sglang": "env B=2"}).launchers() == {
        "vllm": Launcher(prefix=("env", "A=1")),
        "sglang": Launcher(prefix=("env", "B=2")),
    }


def test_the_identity_has_the_whole_installation_but_no_secret(tmp_path, monkeypatch):
    old, new = ({"vllm": with_package(tmp_path, "vllm", v)} for v in ("0.34.0", "0.35.0+cu130"))
    options = Options(engine=["vllm"])
    identities = [
        engine_identity(options, {}),
        engine_identity(options, old),
        engine_identity(options, new),
        engine_identity(options, {"vllm": Launcher(prefix=(*new["vllm"].prefix, "FLAG=1"))}),
    ]
    assert engine_identity(options, new) == identities[2]
    (tmp_path / "0.35.0+cu130/flashinfer-1.0.dist-info").mkdir()
    identities.append(engine_identity(options, new))
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    identities.append(engine_identity(options, new))
    assert len({str(identity) for identity in identities}) == 6
    assert "secret" not in str(identities)


def test_a_release_with_other_rules_is_refused(tmp_path):
    launchers = {"trtllm": with_package(tmp_path, "tensorrt_llm", "1.3.0rc15")}
    identity = engine_identity(Options(engine=["trtllm@1.3.0rc15"]), launchers)
    assert "trtllm" in identity["servers"] | identity["emulated"]
    for engine in ("trtllm", "trtllm@1.3.0rc16"):
        with pytest.raises(Refusal, match=r"--engine trtllm@1\.3\.0rc15"):
            engine_identity(Options(engine=[engine]), launchers)


@pytest.mark.parametrize(
    "options",
    [
        Options(engine=["vllm"], require_ran=True),
        Options(engine=["vllm"], min_tokens_per_second=10),
        Options(engine=["transformers", "vllm"], max_token_ms=10),
        Options(engine=["transformers", "vllm"], compare_original=True),
        Options(rotate=32, max_token_ms=10),
    ],
)
def test_what_no_engine_would_measure_is_refused(options):
    with pytest.raises(Refusal, match="QUANT_PIPELINE_ENGINE_VLLM"):
        engine_identity(options, {})


def test_an_environment_without_the_engine_is_refused():
    with pytest.raises(Refusal, match="finds no sglang"):
        engine_identity(Options(engine=["sglang"]), {"sglang": parse_launcher("", sys.prefix)})


def test_transformers_serves_only_when_figures_are_wanted():
    assert launcher_for("transformers", Options(), {}) is None
    assert launcher_for("transformers", Options(compare_original=True), {}) is not None


def test_limits_meant_for_another_engine_do_not_start_transformers(tmp_path):
    options = Options(engine=["transformers", "vllm"], min_tokens_per_second=300)
    launchers = {"vllm": with_package(tmp_path, "vllm", "0.35.0")}
    assert list(engine_identity(options, launchers)["servers"]) == ["vllm"]


def test_the_advice_for_a_named_release_names_that_release():
    assert "make engine-trtllm" in how_to_run("trtllm")
    advice = how_to_run("trtllm@1.3.0rc15")
    assert "==1.3.0rc15" in advice and "make" not in advice


def test_a_mistyped_start_timeout_is_refused_before_any_work(monkeypatch):
    monkeypatch.setenv("QUANT_PIPELINE_START_TIMEOUT", "1h")
    with pytest.raises(Refusal, match="whole number of seconds"):
        engine_identity(Options(compare_original=True), {})


@pytest.mark.parametrize(
    ("engine", "flag"),
    [("vllm", "--tensor-parallel-size"), ("sglang", "--tp-size"), ("trtllm", "--tp_size")],
)
def test_the_serve_command_has_the_parallel_size_and_a_quoted_path(command_for, engine, flag):
    words = shlex.split(command_for(engine, "/my models/$(x)", tp=4))
    assert "/my models/$(x)" in words
    assert words[words.index(flag) + 1] == "4"


@pytest.mark.parametrize(
    ("files", "is_needed"),
    [
        ("tekken.json", True),
        ("tekken.json tokenizer.json", True),
        ("tekken.json chat_template.jinja", True),
        ("tekken.json tokenizer.json chat_template.jinja", False),
        ("tekken.json tokenizer.json tokenizer_config.json", False),
        ("tokenizer.json", False),
    ],
)
def test_vllm_is_told_to_use_mistrals_tokenizer_where_no_other_is_whole(tmp_path, files, is_needed):
    for name in files.split():
        (tmp_path / name).write_text('{"chat_template": "{{ messages }}"}')
    command = serve_command("vllm", config_only(tmp_path, LLAMA_8B), Options())
    assert ("--tokenizer-mode mistral" in command) == is_needed


@pytest.mark.parametrize("engine", SERVERS)
@pytest.mark.parametrize("config", [LLAMA_8B, HYBRIDS[0]])
def test_the_printed_command_is_the_tested_one(engine, config, tmp_path, monkeypatch):
    folder, started = config_only(tmp_path, config), []
    (folder / "tekken.json").touch()
    options = Options(tp=2, kv_cache="fp8", trust_remote_code=True)
    monkeypatch.setattr(
        server, "run_server", lambda command, _: nullcontext(started.extend(command))
    )
    installed = SimpleNamespace(
        engine=engine, emulated=False, launcher=SimpleNamespace(command=lambda words, _: words)
    )
    with server.ServerUnderTest(installed, options, ("cpu",), tmp_path).serving(folder):
        printed = with_checkpoint(serve_command(engine, folder, options), str(folder))
    assert started == shlex.split(printed)


@pytest.mark.parametrize(
    ("engine", "flag"),
    [
        ("vllm", "--max-num-seqs"),
        ("sglang", "--max-running-requests"),
        ("trtllm", "--max_batch_size"),
    ],
)
def test_only_a_hybrid_models_batch_is_limited(engine, flag):
    def command(config):
        return " ".join(
            SERVERS[engine].serve(Launch("model", Options(concurrency=[1, 48]), config))
        )

    assert all(f"{flag} 48" in command(config) for config in HYBRIDS)
    assert flag not in command(LLAMA_8B)


def test_no_command_is_offered_that_would_drop_a_rotation(command_for):
    assert command_for("transformers", "s3://b/model", rotate=32) == ""
    assert command_for("vllm", "model", rotate=32).startswith("vllm serve model ")


def test_the_trtllm_probe_travels_whole_on_the_command_line():
    launch = Launch("model", Options(tp=2))
    _, _, script, job = SERVERS["trtllm"].probe(launch, [[255_999] * 256] * 8)
    assert "quant_pipeline" not in script
    assert '"tensor_parallel_size": 2' in job
    assert len(job) < 128 * 1024  # Linux's limit on one argument.


def test_a_checkpoint_on_s3_is_fetched_before_it_is_served(command_for):
    fetch, serve = map(shlex.split, command_for("vllm", "s3://b/a b").split(" && "))
    assert fetch[:-1] == ["aws", "s3", "sync", "s3://b/a b"]
    assert serve[:3] == ["vllm", "serve", fetch[-1]]
