import json
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from quant_pipeline.cli.main import main
from quant_pipeline.errors import Refusal
from quant_pipeline.fs import files
from quant_pipeline.schema.request import Request
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.garbage import collect_garbage
from quant_pipeline.store.releases import publish, roll_back
from tests.store.helpers import facts, never, release, writes


def stored(store):
    names = files.list_files(store.root / "artifacts")
    return {name.split("/")[1] for name in names if name.endswith("manifest.json")}


def test_only_what_nothing_needs_is_removed(store):
    oldest, earlier, latest = (release(store, revision) for revision in "abc")
    trial, locked = (store.build("trial", {"n": n}, writes()) for n in range(2))
    everything, later = stored(store), time.time() + 60

    assert collect_garbage(store, time.time() - 600, keep=0, dry_run=False) == []
    with store.lock(locked.stage, locked.key):
        foreseen = collect_garbage(store, later, keep=1, dry_run=True)
        assert stored(store) == everything
        assert collect_garbage(store, later, keep=1, dry_run=False) == foreseen

    assert stored(store) == {latest.key, latest.artifacts["codes"], earlier.key, locked.key}
    assert not trial.folder.exists()
    assert roll_back(store, "org/model", "fp8").revision == "b"
    with pytest.raises(Refusal, match="missing"):
        roll_back(store, "org/model", "fp8", oldest.number)


def test_the_next_rollback_survives_an_earlier_one(store):
    for revision in "abcd":
        release(store, revision)
    roll_back(store, "org/model", "fp8")
    collect_garbage(store, time.time() + 60, keep=1, dry_run=False)

    listed = CliRunner().invoke(main, ["list", "--history", "--json", "--store", store.url])
    kept = {one["revision"]: one["stored"] for one in map(json.loads, listed.stdout.splitlines())}
    assert kept == {"a": False, "b": True, "c": True, "d": True}
    assert roll_back(store, "org/model", "fp8").revision == "b"


def test_using_an_artifact_keeps_it(store):
    used, _ = (store.build("trial", {"n": n}, writes()) for n in range(2))
    time.sleep(1.5)
    since = time.time()
    store.build("trial", {"n": 0}, never)
    collect_garbage(store, since, keep=0, dry_run=False)
    assert stored(store) == {used.key}


def test_the_commands(store):
    def run(*arguments):
        result = CliRunner().invoke(
            main, [*arguments, "--store", store.url], catch_exceptions=False
        )
        return result.exit_code, result.output

    def revisions(*arguments):
        return [json.loads(line)["revision"] for line in run(*arguments, "--json")[1].splitlines()]

    assert "Nothing is published" in run("list")[1]
    release(store, "a")
    latest = release(store, "b")
    assert latest.checkpoints["layout"] in run("list", "https://huggingface.co/ORG/model")[1]
    assert revisions("rollback", "org/model", "--format", "FP8") == revisions("list") == ["a"]
    assert revisions("list", "--history") == ["a", "b", "a"]
    assert run("rollback", "org/model", "--format", "nvfp4")[0] == 2
    assert run("gc", "--dry-run") == (0, "Would remove 0, up to 0 bytes.\n")


def test_a_published_models_unused_codes_go_unless_they_are_asked_for(store):
    codes, checkpoint = (store.build(stage, {}, writes()) for stage in ("calibration", "release"))
    request = Request(model="org/model", revision="a", format="fp8")
    publish(store, request, "a", checkpoint, {"calibration": codes.key}, facts())
    collect_garbage(store, time.time() - 600, keep=0, dry_run=False)
    collect_garbage(store, time.time() + 60, keep=0, dry_run=False, keep_codes=True)
    assert stored(store) == {codes.key, checkpoint.key}
    collect_garbage(store, time.time() + 60, keep=0, dry_run=False)
    assert stored(store) == {checkpoint.key}


def collect_all(store):
    return collect_garbage(store, time.time() + 60, keep=0, dry_run=False)


def put(path, text="mine"):
    if isinstance(path, Path):
        path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize("name", ["work/thesis/ch/one.tex", "artifacts/a/b/manifest.json", "notes"])
def test_a_folder_that_is_no_store_is_refused(store, name):
    put(store.root / name)
    with pytest.raises(Refusal, match="is not a store"):
        collect_all(store)
    assert list(files.list_files(store.root)) == [name]


def test_only_our_unchanged_files_are_removed_from_a_store(store):
    def crash(folder):
        writes()(folder)
        raise KeyboardInterrupt

    added, edited = (store.build("trial", {"n": n}, writes(b"ours")) for n in range(2))
    with pytest.raises(KeyboardInterrupt):
        store.build("crashed", {}, crash)
    (work,) = (store.local / "work/crashed").iterdir()
    theirs = [
        store.root / "work/thesis/ch/one.tex",
        store.root / "artifacts/photos" / ("0" * 24) / "manifest.json",
        store.root / "artifacts/photos" / ("0" * 24) / "20260101/cat.jpg",
        files.locate(added.url) / "layout/notes.txt",
        files.locate(added.url).parent / ".DS_Store",
        files.locate(edited.url) / "layout/weights",
        work / "notes.txt",
    ]
    for path in theirs:
        put(path)
    collect_all(store)
    areas = {root / area for root in (store.root, store.local) for area in ("artifacts", "work")}
    left = {str(area / name) for area in areas for name in files.list_files(area)}
    assert left == set(map(str, theirs))


def test_a_damaged_artifact_is_collected_too(store):
    artifact = store.build("trial", {}, lambda out: put(out / "other") or writes()(out))
    (files.locate(artifact.url) / "other").unlink()
    with pytest.raises(Refusal, match="damaged"):
        store.open("trial", artifact.key)
    collect_all(store)
    assert files.list_files(store.root / "artifacts") == {}


def test_only_our_files_are_removed_from_the_model_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANT_PIPELINE_HOME", str(tmp_path))
    cache, key = files.cache_folder("models"), "0" * 24
    theirs = {"mine/used", "mine/model/weights", f"{key}/notes.txt", f"{key}/model/notes.txt"}
    for name in (*theirs, f"{key}/used", f"{key}/listing.json"):
        put(cache / name)
    (cache / key / "model/weights").symlink_to(cache / "mine/model/weights")
    assert [garbage.kind for garbage in collect_all(Store())] == ["source"]
    assert files.list_files(cache).keys() == theirs
