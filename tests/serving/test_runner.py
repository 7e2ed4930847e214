"""However a server fails, the failure is named and no process or port is left."""

import os
import signal
import subprocess
import sys
import time

import pytest

from quant_pipeline.serving.load_client import measure_load
from quant_pipeline.serving.logs import EngineFailure, explain_failure
from quant_pipeline.serving.runner import run_probe, run_server
from tests.loadtest.faults import faulty, leftovers
from tests.mock_hub import serve


def test_a_crash_at_the_start_is_quoted_under_its_rule(tmp_path):
    with (
        pytest.raises(EngineFailure) as caught,
        run_server(faulty("crash", tmp_path), tmp_path / "log"),
    ):
        pytest.fail("a dead server was taken for ready")
    finding = explain_failure("vllm", caught.value)
    assert (finding.rule, finding.severity) == ("shard-groups", "error")
    assert "status 1" in finding.message
    assert "384 is not divisible by 256" in finding.message
    assert not leftovers(tmp_path)


def test_a_crash_on_a_request_is_quoted_under_its_rule(tmp_path):
    with (
        pytest.raises(EngineFailure) as caught,
        run_server(faulty("crash-on-request", tmp_path), tmp_path / "log") as server,
    ):
        server.post("/v1/completions", {})
    assert explain_failure("vllm", caught.value).rule == "resources"
    assert not leftovers(tmp_path)


def test_a_server_that_never_gets_ready_times_out(tmp_path):
    with (
        pytest.raises(EngineFailure, match="not ready"),
        run_server(faulty("never-ready", tmp_path), tmp_path / "log", timeout=5),
    ):
        pytest.fail("status 503 was taken for ready")
    assert not leftovers(tmp_path)


def test_a_proxy_gets_no_loopback_traffic(tmp_path, monkeypatch):
    with serve(lambda *request: (502, {}, b"")) as proxy:
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        with run_server(faulty("hang", tmp_path), tmp_path / "log", timeout=120) as server:
            assert server.is_ready()


def test_a_missing_program_is_named(tmp_path):
    with (
        pytest.raises(EngineFailure) as caught,
        run_server(["env", "no-such-engine"], tmp_path / "log"),
    ):
        pytest.fail("nothing was started")
    assert "no-such-engine" in explain_failure("vllm", caught.value).message


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("garbage", "DecodeError"),
        ("half-stream", "without a finish reason"),
        ("error-event", "kernel failed"),
        ("status-500", "status 500"),
        ("crash-on-request", "Error"),
        ("hang", "no complete answer"),
    ],
)
def test_broken_streams_count_as_errors(fault, error, tmp_path):
    with run_server(faulty(fault, tmp_path), tmp_path / "log") as server:
        assert leftovers(tmp_path)
        figures = measure_load(server.port, [{}] * 4, 2, timeout=1 if fault == "hang" else 60)
    assert figures.errors == figures.requests == 2
    assert error in figures.first_error
    assert figures.tokens_per_second == 0
    assert not leftovers(tmp_path)


@pytest.mark.slow
def test_a_server_that_ignores_sigterm_is_killed(tmp_path):
    with run_server(faulty("ignore-sigterm", tmp_path), tmp_path / "log"):
        assert leftovers(tmp_path)
    assert not leftovers(tmp_path)


def test_kill_9_of_the_run_ends_the_server(tmp_path):
    script = (
        "import pathlib, sys, time\n"
        "from quant_pipeline.serving.runner import run_server\n"
        "with run_server(sys.argv[2:], pathlib.Path(sys.argv[1])):\n"
        "    print('ready', flush=True)\n"
        "    time.sleep(3600)\n"
    )
    command = [sys.executable, "-c", script, str(tmp_path / "log"), *faulty("hang", tmp_path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as run:
        assert run.stdout.readline() == b"ready\n"
        os.killpg(run.pid, signal.SIGKILL)
    deadline = time.monotonic() + 120
    while leftovers(tmp_path) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not leftovers(tmp_path)


def test_a_probe_gives_its_result_or_its_cause(tmp_path):
    prints = "print('banner'); print('probe result: [[-1.5]]')"
    assert run_probe([sys.executable, "-c", prints], tmp_path / "log") == [[-1.5]]
    with pytest.raises(EngineFailure) as caught:
        run_probe([sys.executable, "-c", "import absent_engine"], tmp_path / "log")
    assert "No module named 'absent_engine'" in explain_failure("trtllm", caught.value).message
