"""Whatever happens, the pointer, the output and Dagster's latest event come to agree."""

import json
import random
import shutil
from contextlib import suppress
from pathlib import Path

import dagster as dg
import pytest

from quant_pipeline.assets.automation import reconcile
from quant_pipeline.errors import Refusal
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import current, publishing
from quant_pipeline.watch.trouble import current_trouble
from tests.assets.helpers import invoke, json_lines
from tests.mock_hub import model_files
from tests.pairs import in_full_matrix
from tests.watch.daemon import daemon as daemon
from tests.writable_hub import hub as hub

MODEL, PARTITION = "org/model", "fp8|org/model"


class World:
    """A watched model, and the things that can happen to it. Each method is one of them."""

    def __init__(self, daemon, hub, watch, folder):
        self.daemon, self.hub, self.watch, self.folder = daemon, hub, watch, folder
        self.entry = {"model": MODEL, "format": "fp8", "method": "rtn", "output": f"{folder}/0"}
        self.revisions, self.is_broken = [], False
        self.new_revision()
        self.mend_list()

    @property
    def output(self):
        return Path(self.entry["output"], "fp8")

    def state(self):
        """Return a value that changes unless an event had nothing to act on."""
        asked = len(self.revisions), dict(self.entry), self.is_broken
        served = sorted(self.output.rglob("*"))
        return asked, served, current(Store(), MODEL, "fp8"), len(self.daemon.active)

    def new_revision(self):
        self.revisions.append(self.hub.commit(MODEL, model_files(len(self.revisions))))

    def rollback(self):
        invoke("rollback", MODEL, "--format", "fp8")

    def edit_recipe(self):
        self.entry["method"] = "gptq" if self.entry["method"] == "rtn" else "rtn"
        self.mend_list()

    def edit_output(self):
        self.entry["output"] = f"{self.folder}/{(int(self.entry['output'][-1]) + 1) % 3}"
        self.mend_list()

    def typo(self):
        self.watch(json.dumps({"models": [self.entry | {"bitz": 4}]}))
        self.is_broken = True

    def mend_list(self):
        self.watch(json.dumps({"models": [self.entry]}))
        self.is_broken = False

    def delete_output(self):
        shutil.rmtree(self.output, ignore_errors=True)

    def delete_a_file(self):
        (self.output / "layout/weights").unlink(missing_ok=True)

    def kill_runs(self):
        self.daemon.finish(None)

    def kill_runs_after_their_upload(self):
        for run in self.daemon.active:
            with suppress(Refusal, dg.Failure):
                self.daemon.work(run, dies_before_publishing=True)
        self.daemon.finish(None)

    def finish_runs(self):
        self.daemon.finish()

    def tick(self):
        self.daemon.wait(60)
        return self.daemon.tick()

    def settle(self):
        for _ in range(3):
            self.finish_runs()
            self.tick()
        self.finish_runs()

    def assert_all_agree(self):
        release = current(Store(), MODEL, "fp8")
        weights = Path(release.checkpoints["layout"], "weights").read_bytes()
        assert (self.output / "layout/weights").read_bytes() == weights
        shown = self.daemon.shown(PARTITION)
        assert shown["Checkpoint, layout"] == release.checkpoints["layout"]
        assert (shown["revision"], shown["current_release"]) == (release.revision, release.number)
        assert self.tick() == self.tick() == self.daemon.night() == []
        assert current(Store(), MODEL, "fp8") == release and not current_trouble(Store())
        return release


@pytest.fixture
def world(daemon, hub, watch, tmp_path):
    return World(daemon, hub, watch, tmp_path / "outputs")


@pytest.fixture
def two_releases(world):
    world.settle()
    world.new_revision()
    world.settle()
    return world


MISHAPS = [
    *(World.new_revision, World.rollback, World.edit_recipe, World.edit_output, World.typo),
    *(World.delete_output, World.delete_a_file),
    *(World.kill_runs, World.kill_runs_after_their_upload),
]
EVENTS = [*MISHAPS, *[World.mend_list] * 2, *[World.finish_runs] * 3, *[World.tick] * 6]


def apply_events(world, chance):
    """Apply random events until every mishap has changed something, and then a few more."""
    owed = [*MISHAPS]
    while owed:
        event, before = chance.choice([*EVENTS, *owed, *owed]), world.state()
        print(event.__name__)
        event(world)
        if event in owed and world.state() != before:
            owed.remove(event)
    for event in chance.choices(EVENTS, k=chance.randrange(4)):
        print(event.__name__)
        event(world)


@pytest.mark.parametrize("seed", [*range(6), *in_full_matrix(*range(6, 200))])
def test_everything_agrees_within_three_ticks_of_any_sequence(two_releases, seed):
    world = two_releases
    apply_events(world, random.Random(seed))
    if world.is_broken:
        world.mend_list()
    world.settle()
    release = world.assert_all_agree()
    # Only a rollback may keep the latest revision and recipe from being the current ones.
    history = json_lines(invoke("list", MODEL, "--history", "--json").stdout)
    made = [each for each in history if not each["restores"]][-1]
    asked = (world.revisions[-1], world.entry["method"])
    assert asked in {
        (made["revision"], made["request"]["method"]),
        (release.revision, release.request["method"]),
    }


def test_a_rollback_is_an_event_on_every_asset(two_releases):
    world = two_releases
    world.rollback()
    assert world.tick() == []
    shown = world.daemon.shown(PARTITION)
    assert (shown["Result"], shown["KL"]) == ("Rolled back to release 1", "0.1000 nats per token")
    assert shown["report"].endswith(f"{world.assert_all_agree().key}.html")
    assert world.daemon.shown(PARTITION, "calibrated_model")["revision"] == world.revisions[0]
    events = world.daemon.instance.fetch_materializations(dg.AssetKey("engine_load_test"), 10)
    assert len(events.records) == 3


def test_an_unwatched_models_rollback_is_an_event_too(two_releases):
    two_releases.watch("models: []")
    two_releases.rollback()
    two_releases.tick()
    assert two_releases.daemon.shown(PARTITION)["revision"] == two_releases.revisions[0]


def test_a_run_that_a_typo_failed_is_launched_when_it_is_mended(world):
    for _ in range(5):  # Each is launched at once, however many have failed.
        assert world.tick() == [PARTITION]
        world.typo()
        world.finish_runs()
        assert world.tick() == [] and current(Store(), MODEL, "fp8") is None
        world.mend_list()


@pytest.mark.parametrize(
    "steps", [("rollback", "edit_output"), ("typo", "rollback", "tick", "mend_list")], ids=" ".join
)
def test_the_output_follows_a_rollback(two_releases, steps):
    for step in steps:
        getattr(two_releases, step)()
    assert two_releases.tick() == [f"deliver {PARTITION}"]
    two_releases.finish_runs()
    assert two_releases.assert_all_agree().revision == two_releases.revisions[0]


def test_a_lost_output_is_restored_while_the_next_revision_is_quantized(two_releases):
    world = two_releases
    world.new_revision()
    assert world.tick() == [PARTITION]
    world.delete_output()
    assert world.tick() == [f"deliver {PARTITION}"]
    assert world.tick() == []


def test_no_delivery_is_launched_between_a_runs_upload_and_its_publication(two_releases):
    world = two_releases
    world.new_revision()
    assert world.tick() == [PARTITION]
    with publishing(Store(), MODEL, "fp8"):
        world.daemon.work(*world.daemon.active, dies_before_publishing=True)
        assert world.tick() == []
    world.kill_runs()
    assert world.tick() == [f"deliver {PARTITION}", PARTITION]


def test_no_delivery_is_launched_if_a_run_publishes_during_the_tick(two_releases, monkeypatch):
    def read_and_be_overtaken(store):
        pointers = read(store)
        world.finish_runs()
        return pointers

    world, read = two_releases, reconcile.all_pointers
    world.new_revision()
    assert world.tick() == [PARTITION]
    monkeypatch.setattr(reconcile, "all_pointers", read_and_be_overtaken)
    assert world.tick() == world.tick() == []
    assert world.assert_all_agree().number == 3


def test_a_file_in_the_way_is_named_and_its_removal_lets_the_next_revision_through(two_releases):
    world = two_releases
    (world.output / ".DS_Store").write_text("icons")
    (world.output / "notes.txt").write_text("mine")
    world.new_revision()
    assert world.tick() == world.daemon.night() == []
    (trouble,) = current_trouble(Store())
    assert "notes.txt" in trouble.message and (trouble.model, trouble.line) == (MODEL, 1)
    (world.output / "notes.txt").unlink()
    world.settle()
    assert world.assert_all_agree().revision == world.revisions[-1]


def test_a_repository_is_restored_and_made_public_and_its_rate_limit_is_kept(two_releases):
    world, hub = two_releases, two_releases.hub

    def assert_delivers():
        world.mend_list()
        assert world.tick() == [f"deliver {PARTITION}"]
        world.finish_runs()
        assert world.tick() == [] and "weights" in hub.files("me/served")

    world.entry["output"] = "hf://me/served"
    assert_delivers()
    del hub.repositories["me/served"]
    assert_delivers()
    world.entry["public"] = True
    assert_delivers()
    assert not hub.repositories["me/served"].private

    hub.allowance = 1  # The survey takes the last request.
    world.daemon.tick()
    hub.requests.clear()
    assert world.daemon.tick() == [] and not hub.requests


def test_releases_that_are_in_order_are_inspected_in_turn(daemon, hub, watch, tmp_path):
    names = [f"org/model-{number}" for number in range(4)]
    for name in names:
        hub.commit(name, model_files())
    defaults = {"format": "fp8", "output": f"{tmp_path}/out/{{model}}"}
    watch(json.dumps({"defaults": defaults, "checks_per_tick": 4, "models": names}))
    daemon.tick()
    daemon.finish()
    daemon.tick()
    shutil.rmtree(tmp_path / "out")
    first, second = daemon.tick(), daemon.tick()
    assert len(first) == 2 and sorted(first + second) == [f"deliver fp8|{name}" for name in names]


def test_a_damaged_pointer_stops_no_other_model(two_releases):
    damaged = Store().root / "published/other-00000000/fp8/000001.json"
    damaged.parent.mkdir(parents=True)
    damaged.write_text("{")
    two_releases.delete_output()
    assert two_releases.tick() == [f"deliver {PARTITION}"]
    assert [str(damaged) in trouble.message for trouble in current_trouble(Store())] == [True]


def test_list_shows_the_recipe_and_whether_the_output_is_in_step(two_releases):
    world = two_releases
    world.entry["layer"] = ["attention=none"]
    world.mend_list()
    world.settle()
    shown = invoke("list", "Model").stdout
    assert "recipe: --method rtn --samples 16 --length 512 --layer attention=none" in shown
    assert f"output: {world.output} is in step." in shown
    world.delete_a_file()
    assert f"output: {world.output} is NOT in step." in invoke("list").stdout
    (world.output / "notes.txt").write_text("mine")
    *earlier, latest = json_lines(invoke("list", "--history", "--json").stdout)
    assert [each["output"] for each in earlier] == [None, None]
    assert not latest["output"]["in_step"] and "notes.txt" in latest["output"]["problem"]
