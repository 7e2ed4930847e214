"""The real daemon, with a real S3 server, and mocks of the hub and a webhook's receiver."""

import json
import logging
import sys
from datetime import UTC, datetime, timedelta

import pytest
from dagster._core.remote_origin import InProcessCodeLocationOrigin
from dagster._core.scheduler.instigation import TickStatus
from dagster._core.test_utils import (
    InProcessTestWorkspaceLoadTarget,
    create_test_daemon_workspace_context,
    freeze_time,
)
from dagster._core.types.loadable_target_origin import LoadableTargetOrigin
from dagster._scheduler.scheduler import launch_scheduled_runs
from transformers import AutoModelForCausalLM

from quant_pipeline.assets.release_events import shows_release
from quant_pipeline.fs import files
from quant_pipeline.instance import open_instance
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import current, history
from tests.assets.helpers import as_flags, invoke, json_lines, running_ui
from tests.forked import exit_code, forked_command
from tests.mock_hub import model_files, serve
from tests.servers import minio as minio
from tests.servers import wait_for
from tests.tiny_models import build_tiny_model
from tests.writable_hub import hub as hub

FORMATS = ["fp8", "nvfp4"]


def idle_ticks(instance):
    """How often the sensor has looked and launched nothing."""
    states = [s for s in instance.all_instigator_state() if s.instigator_name == "new_releases"]
    ticks = [t for s in states for t in instance.get_ticks(s.instigator_origin_id, s.selector_id)]
    assert not [tick.error for tick in ticks if tick.error]
    return sum(tick.status == TickStatus.SKIPPED for tick in ticks)


@pytest.mark.slow
def test_a_pattern_is_released_rolled_back_and_restored(
    hub, minio, home, quick, tmp_path, monkeypatch
):
    def commit(seed):
        folder = build_tiny_model("llama", tmp_path / str(seed), seed=seed)
        return hub.commit("org/tiny", {path.name: path.read_bytes() for path in folder.iterdir()})

    def receive(method, path, body):
        heard.append(json.loads(body))
        return 200, {}, b""

    def revisions():
        return [[each.revision for each in history(Store(), "org/tiny", f)] for f in FORMATS]

    def served():
        """Return the recipes that the hub and S3 serve."""
        record = files.read_json(prefix / "current.json")
        on_s3 = record and files.locate(record["checkpoints"]["compressed-tensors"])
        on_hub = hub.files("me/tiny-fp8") if "me/tiny-fp8" in hub.repositories else {}
        return [
            on_hub.get("recipe.yaml", b"").decode(),
            (on_s3 / "recipe.yaml").read_text() if record else "",
        ]

    def wait_until_all_show(revision, runs):
        wait_for(lambda: all(revision in recipe for recipe in served()), pause=0.5)
        releases = [current(Store(), "org/tiny", format) for format in FORMATS]
        wait_for(lambda: all(shows_release(instance, each) for each in releases), pause=0.5)
        wait_for(lambda: all(run.is_finished for run in instance.get_runs()), pause=0.5)
        so_far = idle_ticks(instance)
        wait_for(lambda: idle_ticks(instance) > so_far + 1, pause=0.5)
        assert [run.is_success for run in instance.get_runs()] == [True] * runs

    home.mkdir()
    bucket = minio.new_bucket()
    prefix = files.locate(f"{bucket}/tiny/nvfp4")
    entries = [
        {"model": "org/*", "formats": "fp8", "output": "hf://me/{model}-{format}"},
        {"model": "org/*", "formats": "nvfp4", "output": bucket + "/{model}"},
    ]
    watched = {"defaults": quick, "models": entries}
    (home / "watch.yaml").write_text(json.dumps(watched))
    heard, first = [], commit(0)
    assert invoke("run", "org/tiny", "--format", ",".join(FORMATS)).exit_code == 0
    done = invoke("run", "org/tiny", "--format", "fp8", "--samples", 4, "--json")
    assert json.loads(done.stdout)["trial"]

    assert len(hub.repositories["me/tiny-fp8"].commits) == 2  # The trial made none.
    monkeypatch.setenv("QUANT_PIPELINE_SENSOR_SECONDS", "1")
    with serve(receive) as url, open_instance() as instance:
        monkeypatch.setenv("QUANT_PIPELINE_WEBHOOK", url)
        with running_ui([sys.executable, "-m", "quant_pipeline"], tmp_path / "ui.log"):
            wait_for(lambda: idle_ticks(instance) > 1, pause=0.5)
            assert (instance.get_runs_count(), revisions()) == (3, [[first]] * 2)

            second = commit(1)
            wait_for(lambda: len(heard) >= 2, seconds=1800)
            wait_until_all_show(second, runs=5)
            assert revisions() == [[first, second]] * 2

            # With the list broken, only the sensor can move the outputs back, once it is mended.
            (home / "watch.yaml").write_text("models: [")
            for format in FORMATS:
                assert invoke("rollback", "org/tiny", "--format", format).exit_code == 0
            (home / "watch.yaml").write_text(json.dumps(watched))
            wait_until_all_show(first, runs=7)

            del hub.repositories["me/tiny-fp8"]
            files.remove(prefix)
            wait_until_all_show(first, runs=9)

    published = [(e["format"], e["revision"]) for e in heard if e["event"] == "published"]
    assert sorted(published) == [(format, second) for format in FORMATS]
    assert AutoModelForCausalLM.from_pretrained("me/tiny-fp8").config.quantization_config
    checkpoints = files.read_json(prefix / "current.json")["checkpoints"]
    assert invoke("check", checkpoints["compressed-tensors"]).exit_code == 0
    listed = json_lines(invoke("list", "--json").stdout)
    assert [each["output"]["in_step"] for each in listed] == [True, True]


@pytest.mark.slow
def test_the_schedule_fires_by_itself(hub, home):
    """Dagster's scheduler runs with its clock on either side of 02:00, and the sensor is off."""
    hub.commit("org/model", model_files())
    home.mkdir()
    (home / "watch.yaml").write_text("models: [{model: org/model, format: fp8}]")
    code = InProcessTestWorkspaceLoadTarget(
        InProcessCodeLocationOrigin(
            LoadableTargetOrigin(module_name="quant_pipeline.definitions", attribute="defs")
        )
    )
    launched = {}
    with (
        open_instance() as instance,
        create_test_daemon_workspace_context(code, instance) as loaded,
    ):
        for minute in (-2, -1, 1, 2):
            now = datetime(2030, 1, 1, 2, tzinfo=UTC) + timedelta(minutes=minute)
            with freeze_time(now):
                assert not any(launch_scheduled_runs(loaded, logging.getLogger(), now, {}))
            launched[minute] = [run.tags["dagster/partition"] for run in instance.get_runs()]
    assert launched == {-2: [], -1: [], 1: ["fp8|org/model"], 2: ["fp8|org/model"]}


@pytest.mark.slow
@pytest.mark.usefixtures("light_run")
def test_a_kill_during_the_upload_loses_nothing(hub, model, quick, tmp_path):
    def kill():
        process.kill()
        return 500

    words = [
        "run",
        model,
        "--format",
        "fp8",
        *as_flags(quick | {"device": "cpu"}),
        "--output",
        "hf://me/tiny",
        "--json",
    ]
    hub.on_commit = kill
    with forked_command(words, tmp_path / "output") as process:
        assert exit_code(process) == -9
    assert [*hub.files("me/tiny")] == [".gitattributes"] and not history(Store(), str(model), "fp8")

    hub.on_commit = lambda: None
    result = json.loads(invoke(*words).stdout)
    assert (result["status"], len(result["reused"]), len(hub.uploads)) == ("published", 5, 1)
    assert "model.safetensors" in hub.files("me/tiny")
