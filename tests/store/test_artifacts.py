import errno
import hashlib
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.fs import digests, files
from quant_pipeline.fs.ownership import is_unchanged
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.store import work
from quant_pipeline.store.artifacts import FailedArtifact, MissingArtifact, Store
from quant_pipeline.store.contents import make_room
from tests.servers import wait_for
from tests.store.helpers import FAILED, WEIGHTS, never, writes


def weights(artifact):
    return (artifact.folder / "layout" / "weights").read_bytes()


def test_finished_work_is_neither_redone_nor_read_again(store, monkeypatch):
    first = store.build("stage", {"a": 1, "b": 2}, writes())
    monkeypatch.setattr(digests, "_hash", never)
    again = store.build("stage", {"b": 2, "a": 1}, never)
    assert (first.reused, again.reused) == (False, True)
    assert (again.key, again.outcome, weights(again)) == (first.key, first.outcome, WEIGHTS)


def test_a_failed_verdict_is_kept_and_never_opened(store):
    failed = store.build("stage", {}, writes(outcome=FAILED))
    assert store.build("stage", {}, never).outcome == store.outcome("stage", failed.key) == FAILED
    with pytest.raises(FailedArtifact, match="It is wrong"):
        store.open("stage", failed.key)


@pytest.mark.parametrize(("resume", "kept"), [(True, ["layer-0"]), (False, [])])
def test_a_crash_keeps_the_work_and_shows_none_of_it(store, resume, kept):
    def fill_the_disk(folder):
        (folder / "layer-0").write_text("whole")
        (folder / "layer-1.partial").write_text("ha")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(Unavailable, match="disk filled up"):
        store.build("stage", {}, fill_the_disk)
    assert files.list_files(store.root / "artifacts") == {}
    artifact = store.build("stage", {}, lambda folder: Outcome(), resume)
    assert list(files.list_files(artifact.folder)) == kept


def flip_a_bit(artifact):
    path = files.locate(artifact.url) / "layout" / "weights"
    before = path.stat()
    path.write_bytes(b"\1" + WEIGHTS[1:])
    if not artifact.url.startswith("s3"):
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = {
    "bit": flip_a_bit,
    "file": lambda artifact: (files.locate(artifact.url) / "layout" / "weights").unlink(),
    "manifest": lambda a: (files.locate(a.url).parent / "manifest.json").write_text('{"files'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_artifact_is_refused_and_rebuilt(store, damage):
    first = store.build("stage", {}, writes())
    DAMAGE[damage](first)
    with pytest.raises(MissingArtifact):
        store.open("stage", first.key)
    rebuilt = store.build("stage", {}, writes())
    assert (rebuilt.reused, rebuilt.url, weights(rebuilt)) == (False, first.url, WEIGHTS)


def test_a_newer_format_is_left_alone(store):
    path = files.locate(store.build("stage", {}, writes()).url).parent / "manifest.json"
    path.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(Refusal, match="newer"):
        store.build("stage", {}, never)
    assert path.exists()


def test_two_processes_on_one_machine_build_once(store):
    with ThreadPoolExecutor() as pool:
        built = list(pool.map(lambda _: Store(store.url).build("stage", {}, writes()), range(4)))
    assert sorted(artifact.reused for artifact in built) == [False, True, True, True]


@pytest.mark.slow
@pytest.mark.parametrize("contents", [(b"same", b"same"), (b"one", b"other")])
def test_two_machines_agree_on_one_artifact(minio, tmp_path, contents):
    url, together = minio.new_bucket(), threading.Barrier(2)

    def build(machine):
        def make(folder):
            together.wait(60)
            return writes(contents[machine])(folder)

        store = Store(url)
        store.local = tmp_path / str(machine)
        return store.build("stage", {}, make)

    with ThreadPoolExecutor() as pool:
        one, other = pool.map(build, range(2))
    assert weights(one) == weights(other) == weights(Store(url).open("stage", one.key))
    assert sum(name.endswith("weights") for name in files.list_files(files.locate(url))) == 1


def test_a_file_that_another_worker_writes_meanwhile_is_not_moved_aside(tmp_path, monkeypatch):
    def written_just_after(path, digest):
        found = is_unchanged(path, digest)
        path.write_bytes(WEIGHTS)
        return found

    monkeypatch.setattr("quant_pipeline.store.contents.is_unchanged", written_just_after)
    make_room(tmp_path, tmp_path / "weights", hashlib.sha256(WEIGHTS).hexdigest())
    assert not (tmp_path / "changed").exists()


@pytest.mark.slow
def test_another_machine_goes_on_with_unfinished_work(minio, tmp_path, monkeypatch):
    monkeypatch.setattr(work, "SNAPSHOT_INTERVAL_SECONDS", 0.05)
    crashing, following = (Store(url) for url in [minio.new_bucket()] * 2)
    following.local = tmp_path

    def crash(folder):
        writes()(tmp_path)
        (tmp_path / "layout").rename(folder / "layout")
        wait_for(lambda: any("snapshot" in name for name in files.list_files(crashing.root)))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        crashing.build("stage", {}, crash)
    assert weights(following.build("stage", {}, lambda folder: Outcome())) == WEIGHTS
    assert files.list_files(following.root / "work") == {}


def test_linked_trees_share_their_bytes(tmp_path):
    writes()(tmp_path)
    digests.link_files(tmp_path / "layout", tmp_path / "copy", ["weights"])
    assert (tmp_path / "copy" / "weights").samefile(tmp_path / "layout" / "weights")


def test_a_truncated_file_is_not_held(store):
    artifact = store.build("release", {}, writes())
    assert store.holds("release", artifact.key)
    (files.locate(artifact.url) / "layout/weights").write_bytes(WEIGHTS[:100])
    assert not store.holds("release", artifact.key)


def test_a_failure_is_made_again_only_if_that_is_asked_for(store):
    store.build("rehearsal", {}, writes(outcome=FAILED))
    assert not store.build("rehearsal", {}, never).outcome.passed

    def failed(outcome):
        return not outcome.passed

    assert store.build("rehearsal", {}, writes(), redo=failed).outcome.passed
    assert store.build("rehearsal", {}, never, redo=failed).reused


def test_a_linked_file_is_not_hashed_again(tmp_path, monkeypatch):
    (tmp_path / "first").mkdir()
    (tmp_path / "first/large").write_bytes(bytes(2 * digests.ALWAYS_HASHED_BYTES))
    known = digests.folder_digests(tmp_path / "first")
    time.sleep(0.02)  # Past a tick of the clock that stamps files.
    monkeypatch.setattr(digests, "_hash", None)
    digests.link_files(tmp_path / "first", tmp_path / "second", known)
    assert [digests.folder_digests(tmp_path / one) for one in ("first", "second")] == [known] * 2


def test_a_rebuild_keeps_what_was_added_or_changed(store):
    layout = files.locate(store.build("stage", {}, writes()).url) / "layout"
    (layout / "weights").write_text("edited")
    (layout / "notes.txt").write_text("mine")
    assert weights(store.build("stage", {}, writes())) == WEIGHTS
    assert (layout / "notes.txt").read_text() == "mine"
    assert [path.read_text() for path in store.root.glob("changed/*/weights")] == ["edited"]
