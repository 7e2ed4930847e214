"""The real daemon, on the default instance, with mocks of the hub and of a webhook's receiver."""

import json
import sys

import pytest
from dagster._core.scheduler.instigation import TickStatus

from quant_pipeline.instance import open_instance
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import history
from tests.assets.helpers import invoke, running_ui
from tests.mock_hub import hub as hub
from tests.mock_hub import serve
from tests.servers import wait_for
from tests.tiny_models import build_tiny_model

FORMATS = ["fp8", "nvfp4"]


def idle_ticks(instance):
    """How often the sensor has looked and launched nothing."""
    states = [s for s in instance.all_instigator_state() if s.instigator_name == "new_releases"]
    ticks = [t for s in states for t in instance.get_ticks(s.instigator_origin_id, s.selector_id)]
    assert not [tick.error for tick in ticks if tick.error]
    return sum(tick.status == TickStatus.SKIPPED for tick in ticks)


@pytest.mark.slow
def test_a_new_revision_is_published_once_in_every_format(hub, home, quick, tmp_path, monkeypatch):
    def commit(seed):
        folder = build_tiny_model("llama", tmp_path / str(seed), seed=seed)
        return hub.commit("org/tiny", {path.name: path.read_bytes() for path in folder.iterdir()})

    def receive(method, path, body):
        heard.append(json.loads(body))
        return 200, {}, b""

    def revisions():
        return [[each.revision for each in history(Store(), "org/tiny", f)] for f in FORMATS]

    home.mkdir()
    watched = {"defaults": {"formats": FORMATS, **quick}, "models": ["org/*"]}
    (home / "watch.yaml").write_text(json.dumps(watched))
    heard, first = [], commit(0)
    assert invoke("run", "org/tiny", "--format", ",".join(FORMATS)).exit_code == 0
    done = invoke("run", "org/tiny", "--format", "fp8", "--samples", 4, "--json")
    assert json.loads(done.stdout)["trial"]

    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
    monkeypatch.setenv("QUANT_PIPELINE_SENSOR_SECONDS", "10")
    with serve(receive) as url, open_instance() as instance:
        monkeypatch.setenv("QUANT_PIPELINE_WEBHOOK", url)
        with running_ui([sys.executable, "-m", "quant_pipeline"], tmp_path / "ui.log"):
            wait_for(lambda: idle_ticks(instance) > 1, pause=2)
            assert (instance.get_runs_count(), revisions()) == (3, [[first]] * 2)

            second = commit(1)
            wait_for(lambda: len(heard) == 2, seconds=1800)
            so_far = idle_ticks(instance)
            wait_for(lambda: idle_ticks(instance) > so_far + 1, pause=2)

        assert (instance.get_runs_count(), revisions()) == (5, [[first, second]] * 2)
    assert sorted((e["event"], e["format"], e["revision"]) for e in heard) == [
        ("published", format, second) for format in FORMATS
    ]
