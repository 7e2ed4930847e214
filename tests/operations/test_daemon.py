"""The real daemon, with a real S3 server, and mocks of the hub and a webhook's receiver."""

import json
import sys

import pytest
from dagster._core.scheduler.instigation import TickStatus
from transformers import AutoModelForCausalLM

from quant_pipeline.fs import files
from quant_pipeline.instance import open_instance
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import history
from tests.assets.helpers import as_flags, invoke, running_ui
from tests.forked import exit_code, forked_command
from tests.mock_hub import serve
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
def test_a_new_revision_is_released_once_in_every_format(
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

    home.mkdir()
    bucket = minio.new_bucket()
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
            wait_for(lambda: len(heard) == 2, seconds=1800)
            so_far = idle_ticks(instance)
            wait_for(lambda: idle_ticks(instance) > so_far + 1, pause=0.5)

        assert (instance.get_runs_count(), revisions()) == (5, [[first, second]] * 2)
    assert sorted((e["event"], e["format"], e["revision"]) for e in heard) == [
        ("published", format, second) for format in FORMATS
    ]
    assert second in hub.files("me/tiny-fp8")["recipe.yaml"].decode()
    assert AutoModelForCausalLM.from_pretrained("me/tiny-fp8").config.quantization_config
    current = files.read_json(files.locate(f"{bucket}/tiny/nvfp4/current.json"))["checkpoints"]
    assert second in (files.locate(current["compressed-tensors"]) / "recipe.yaml").read_text()
    assert invoke("check", current["compressed-tensors"]).exit_code == 0

    assert invoke("rollback", "org/tiny", "--format", "fp8").exit_code == 0
    assert first in hub.files("me/tiny-fp8")["recipe.yaml"].decode()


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
