"""The sensors and the schedule, on a real instance, against a mock of the hub."""

import json
import time
from pathlib import Path

import dagster as dg
import pytest
from click.testing import CliRunner

from quant_pipeline.assets.automation import watch_list_trouble, webhook
from quant_pipeline.assets.jobs import run_config
from quant_pipeline.cli.main import main
from quant_pipeline.fs import files
from quant_pipeline.hub.fetch import ModelRef, content_digest
from quant_pipeline.schema.request import Options
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import current, roll_back
from quant_pipeline.watch.survey import load_survey
from tests.assets.helpers import invoke
from tests.mock_hub import hub as hub
from tests.mock_hub import model_files, save_files, serve
from tests.store.helpers import release
from tests.watch.daemon import daemon as daemon

DEFAULTS = "defaults: {formats: [fp8]}\n"


def test_the_life_of_a_watched_model(daemon, hub, watch):
    both = ["fp8|Org/model", "nvfp4|Org/model"]
    watch("models: [{model: org/model, formats: [fp8, nvfp4]}]")
    first = hub.commit("Org/model", model_files())
    assert daemon.tick() == both
    assert daemon.instance.get_dynamic_partitions("models") == ["Org/model"]
    assert daemon.tick() == daemon.night() == []
    daemon.finish()

    hub.commit("Org/model", model_files() | {"README.md": b"Only the card."})
    assert daemon.tick() == daemon.night() == []
    daemon.cursors.clear()
    assert daemon.tick() == []

    hub.commit("Org/model", model_files(seed=1))
    assert daemon.tick() == both
    hub.repositories["Org/model"].head = first
    assert daemon.tick() == [], "It waits for the runs under way."
    daemon.finish()
    assert daemon.tick() == both, "The publisher has rolled back."
    daemon.finish()

    watch(
        "models: [{model: org/model, formats: [fp8]}, {model: org/model, format: nvfp4, bits: 6}]"
    )
    assert daemon.tick() == ["nvfp4|Org/model"]


@pytest.mark.parametrize(("option", "value"), [("engine", "vllm"), ("calibration", "org/chats")])
def test_a_default_that_the_run_chose_is_what_the_list_asks_for(daemon, hub, watch, option, value):
    content = content_digest(ModelRef("org/model", hub.commit("org/model", model_files())))
    release(Store(), content, **{option: [value], f"{option}_reason": "The model needs it."})
    watch(DEFAULTS + "models: [org/model]")
    assert daemon.tick() == []
    watch(f"{DEFAULTS}models: [{{model: org/model, {option}: {getattr(Options(), option)}}}]")
    assert daemon.tick() == ["fp8|org/model"]


def test_a_folder_is_taken_once_it_is_whole(daemon, watch, tmp_path):
    whole = model_files()
    folder = save_files(
        tmp_path / "model", whole | {"model.safetensors": whole["model.safetensors"][:-2]}
    )
    watch(DEFAULTS + "models: [./model]")
    assert daemon.tick() == []
    save_files(tmp_path / "model", whole)
    assert daemon.tick() == [f"fp8|{folder}"]


def test_a_pattern_takes_what_can_be_quantized_and_trouble_stops_nothing(daemon, hub, watch):
    hub.commit("org/m-good", model_files())
    hub.commit("org/other", model_files())
    hub.commit("org/m-large", model_files(), parameters=9 * 10**9)
    hub.commit("org/m-embedding", model_files(), task="feature-extraction")
    hub.commit("org/m-awq", model_files(quantization_config={"quant_method": "awq"}))
    hub.commit("org/m-modelopt", model_files() | {"hf_quant_config.json": b"{}"})
    hub.commit("solo/gated", model_files(), gated=True)
    hub.commit("solo/down", model_files(), broken=True)
    listed = "[solo/gated, solo/down, solo/typo, ./absent, {model: org/m-*, max_parameters: 8B}]"
    watch(f"{DEFAULTS}models: {listed}")
    assert daemon.tick() == ["fp8|org/m-good"]
    assert "is gated" in load_survey(Store()).problems()["solo/gated"]

    hub.repositories["solo/gated"].gated = hub.repositories["solo/down"].broken = False
    hub.requests.clear()
    assert daemon.tick() == ["fp8|solo/down", "fp8|solo/gated"]
    assert not [url for url in hub.requests if "org/m-" in url]


def test_a_quantized_model_is_taken_only_by_name(daemon, hub, watch):
    for name in ("org/named", "org/matched"):
        hub.commit(name, model_files(quantization_config={"quant_method": "fp8"}))
    watch(f"{DEFAULTS}models: [org/*, org/named]")
    assert daemon.tick() == ["fp8|org/named"]
    assert "List it by name" in load_survey(Store()).problems()["org/matched"]
    assert invoke("list", "--watched").stderr.startswith("Skipped org/matched: ")


def test_a_new_organisation_is_paged_through_and_trickles_in(daemon, hub, watch):
    for number in range(250):
        hub.commit(f"org/{'wanted' if number % 50 == 49 else 'other'}-{number}", model_files())
    watch(f"{DEFAULTS}max_active_runs: 2\nchecks_per_tick: 4\nmodels: [org/wanted-*]")
    launched = []
    for _ in range(4):
        launched += daemon.tick() + daemon.tick() + daemon.night()
        assert len(daemon.active) <= 2
        daemon.finish()
    assert sorted(launched) == sorted(f"fp8|org/wanted-{n}" for n in range(49, 250, 50))


def test_the_rate_limit_is_waited_out(daemon, hub, watch, monkeypatch):
    hub.commit("org/model", model_files())
    watch(DEFAULTS + "models: [org/model]")
    hub.allowance = 0
    assert daemon.tick() == []
    hub.allowance = 100
    assert daemon.tick() == []
    assert len(hub.requests) == 1
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 121)
    assert daemon.tick() == ["fp8|org/model"]


@pytest.mark.parametrize("status", ["refused", "failed"])
def test_a_verdict_is_retried_only_on_new_inputs(daemon, hub, watch, tmp_path, monkeypatch, status):
    hub.commit("org/model", model_files())
    watch("models: [{model: org/model, format: fp8, calibration: ./text.txt}]")
    daemon.tick()
    daemon.finish(status)
    daemon.wait(7 * 86400)
    assert daemon.tick() == daemon.tick() == daemon.night() == []
    (tmp_path / "text.txt").write_text("Here now.")
    assert daemon.tick() == ["fp8|org/model"]
    daemon.finish(status)
    monkeypatch.setenv("QUANT_PIPELINE_ENGINE_VLLM", "/configured/now")
    assert daemon.tick() == ["fp8|org/model"]


def test_retries_back_off_until_the_list_is_saved_or_the_night_comes(daemon, hub, watch):
    hub.commit("org/model", model_files())
    watch(DEFAULTS + "models: [org/model]")
    launched_at = []
    for minute in range(11):
        launched_at += [minute] * len(daemon.tick())
        daemon.finish(None)
        daemon.wait(60)
    assert launched_at == [0, 1, 2, 3, 5, 9]
    assert daemon.night() == ["fp8|org/model"]
    daemon.finish(None)
    assert daemon.tick() == []
    watch(DEFAULTS + "models: [org/model]")
    assert daemon.tick() == ["fp8|org/model"]


def test_a_canceled_run_stays_canceled_until_the_night(daemon, hub, watch):
    hub.commit("org/model", model_files())
    watch(DEFAULTS + "models: [org/model]")
    daemon.tick()
    daemon.instance.report_run_canceled(daemon.active.pop())
    assert (daemon.tick(), daemon.night()) == ([], ["fp8|org/model"])


def test_trouble_fails_a_sensor_that_names_the_model_and_its_line(daemon, hub, watch, tmp_path):
    def trouble():
        daemon.tick()
        daemon.tick(watch_list_trouble)
        with pytest.raises(dg.Failure) as failure:
            daemon.tick(watch_list_trouble)
        assert failure.value.description == daemon.cursors["watch_list_trouble"]
        return failure.value.description

    hub.commit("org/model", model_files())
    watch(DEFAULTS + "models:\n- org/model\n- ./lama")
    assert (named := trouble()).startswith(f"{tmp_path}/lama (line 4 of the watch list): ")
    assert invoke("list", "--watched").stderr == f"Skipped {named}\n"
    watch(DEFAULTS + "models:\n- org/model")
    daemon.finish("refused")
    assert (named := trouble()) == "org/model in fp8 (line 3 of the watch list): <Why>"
    assert invoke("list", "--watched").stderr == f"Held back: {named}\n"
    watch(DEFAULTS + "modles:\n- org/model")
    assert "line 2: there is no setting 'modles'" in trouble()
    watch(DEFAULTS + "models: []")
    assert daemon.tick(watch_list_trouble) == daemon.tick(watch_list_trouble) == []


def test_a_publication_by_hand_clears_a_failure(daemon, hub, watch):
    revision = hub.commit("org/model", model_files())
    watch(DEFAULTS + "models: [org/model]")
    daemon.tick()
    daemon.finish("failed")
    tags = {"dagster/partition": "fp8|org/model"}
    daemon.launch([dg.RunRequest(run_config=run_config({}, revision), tags=tags)])
    daemon.finish()
    assert daemon.night() == []

    (Path(current(Store(), "org/model", "fp8").checkpoints["layout"]) / "weights").unlink()
    assert daemon.tick() == ["fp8|org/model"]


def test_a_lost_checkpoint_is_made_again_and_a_rollback_is_respected(daemon, hub, watch):
    watch(DEFAULTS + "models: [org/model]")
    for seed in range(2):
        hub.commit("org/model", model_files(seed))
        daemon.tick()
        daemon.finish()
    files.remove(Store().root / "artifacts" / "release" / current(Store(), "org/model", "fp8").key)
    assert daemon.tick() == ["fp8|org/model"]
    daemon.finish()
    restored = roll_back(Store(), "org/model", "fp8")
    assert daemon.tick() == daemon.night() == []
    files.remove(Store().root / "artifacts" / "release" / restored.key)
    assert daemon.tick() == [], "A run would publish the withdrawn revision again."
    assert "rollback --to" in load_survey(Store()).stuck[0].message
    hub.commit("org/model", model_files(seed=2))
    assert daemon.tick() == ["fp8|org/model"]


def test_the_webhook_hears_of_each_ending_once_despite_an_outage(daemon, hub, watch, monkeypatch):
    heard, statuses = [], iter([503])

    def receive(method, path, body):
        status = next(statuses, 200)
        heard.extend([json.loads(body)] * (status == 200))
        return status, {}, b""

    watch(DEFAULTS + "models: [org/model]")
    with serve(receive) as url:
        monkeypatch.setenv("QUANT_PIPELINE_WEBHOOK", url)
        daemon.tick(webhook)
        for seed, status in enumerate(["published", "failed", None]):
            hub.commit("org/model", model_files(seed))
            daemon.tick()
            daemon.finish(status)
        for _ in range(3):
            daemon.tick(webhook)
    assert [event["event"] for event in heard] == ["published", "failed", "interrupted"]
    assert heard[0]["checkpoints"] == current(Store(), "org/model", "fp8").checkpoints
    assert heard[1]["text"] == "org/model (fp8) failed: &lt;Why&gt;"


def test_the_webhook_hears_of_what_launches_no_run(daemon, hub, watch, monkeypatch):
    heard = []

    def receive(method, path, body):
        heard.append(json.loads(body))
        return 200, {}, b""

    hub.commit("org/m-awq", model_files(quantization_config={"quant_method": "awq"}))
    with serve(receive) as url:
        monkeypatch.setenv("QUANT_PIPELINE_WEBHOOK", url)
        watch(DEFAULTS + "models: [solo/typo, org/m-*]")
        daemon.tick()
        for _ in range(3):
            daemon.tick(webhook)
        watch(DEFAULTS + "modles: []")
        for _ in range(2):
            daemon.tick(webhook)
        for revision in "ab":
            release(Store(), revision)
        CliRunner().invoke(main, ["rollback", "org/model", "--format", "fp8"])
    events = [(event["event"], event["model"]) for event in heard]
    assert events == [("skipped", "solo/typo"), ("stalled", None), ("rolled_back", "org/model")]
    assert "line 2" in heard[1]["text"] and heard[2]["revision"] == "a"


@pytest.mark.slow
def test_ticks_cover_a_thousand_models_without_flooding_the_queue(daemon, hub, watch):
    """A tick ends by its own deadline. `pytest -s` shows how long each took."""
    names = [f"org/model-{number}" for number in range(1000)]
    for name in names:
        hub.commit(name, model_files())
    watch(json.dumps({"defaults": {"formats": "all"}, "checks_per_tick": 1000, "models": names}))
    for _ in range(20):
        started = time.monotonic()
        daemon.tick()
        print(f"A tick took {time.monotonic() - started:.1f} s")
        if sum(bool(seen.content) for seen in load_survey(Store()).sightings.values()) == 1000:
            break
    else:
        pytest.fail("Some models were never looked at.")
    assert len(daemon.active) == 10
