import itertools
import json
import multiprocessing
import shutil
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.fs import digests, files, swap
from quant_pipeline.release.delivery import folder
from quant_pipeline.release.delivery.folder import check_folder, copy_release
from quant_pipeline.release.delivery.record import RECORD
from tests.release.delivery.helpers import SENDER, build_release, contents, sender
from tests.release.delivery.stopping import is_stopped

OUT = Path("out/fp8")


def beside():
    return sorted(path.name for path in OUT.parent.iterdir())


def copied():
    return {name: data for name, data in contents(OUT).items() if name != RECORD}


@pytest.mark.parametrize("place", ["/proc/absent/x", "new/" + "x" * 300, "loop", "file/x"])
def test_a_folder_that_cannot_be_made_is_refused_first(release, place):
    Path("loop").symlink_to("loop")
    Path("file").touch()
    with pytest.raises(Refusal, match="another --output"):
        check_folder(Path(place, "fp8"), SENDER)


def test_a_link_is_followed_and_the_copy_is_writable(release):
    Path("out").mkdir()
    OUT.symlink_to("../elsewhere")
    copy_release(release, OUT, SENDER)
    assert OUT.is_symlink()
    assert Path("elsewhere/layout/README.md").stat().st_mode & 0o200


@pytest.mark.parametrize("points_at", ["../../store", "absent", None])
def test_a_rerun_removes_no_link_or_folder_of_the_users(release, points_at):
    copy_release(release, OUT, SENDER)
    mine = OUT / "mine"
    mine.symlink_to(points_at) if points_at else mine.mkdir()
    with pytest.raises(Refusal, match="holds mine"):
        check_folder(OUT, SENDER)


@pytest.mark.parametrize("name", ["layout", "report.html"])
def test_a_link_in_place_of_our_own_is_a_change(release, later, name):
    copy_release(release, OUT, SENDER)
    (OUT / name).symlink_to((OUT / name).rename("moved").resolve())
    with pytest.raises(Refusal, match=name):
        copy_release(later, OUT, SENDER)


def test_a_copy_whose_record_names_no_model_is_known_by_its_recipe(release, later):
    shutil.copytree(release.folder, OUT)
    (OUT / RECORD).write_text(json.dumps(list(release.files)))
    with pytest.raises(Refusal, match="holds org/tiny in fp8"):
        copy_release(later, OUT, sender(model="org/other"))


def test_what_lies_beside_the_output_is_left_alone(release):
    Path("out/.fp8.partial").mkdir(parents=True)
    Path("out/.fp8.partial/notes").write_text("mine")
    copy_release(release, OUT, SENDER)
    assert beside() == [".fp8.partial", "fp8"]
    assert Path("out/.fp8.partial/notes").read_text() == "mine"


def test_runs_at_once_leave_one_whole_release(release, later):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda one: copy_release(one, OUT, SENDER), [release, later] * 8))
    assert copied() in (contents(release.folder), contents(later.folder))
    assert beside() == ["fp8"]


def test_a_bad_copy_is_not_swapped_in(release, later, monkeypatch):
    copy_release(release, OUT, SENDER)
    monkeypatch.setattr(shutil, "copyfile", lambda source, target: target.write_text("noise"))
    with pytest.raises(Unavailable, match="differs from the release"):
        copy_release(later, OUT, SENDER)
    assert copied() == contents(release.folder) and beside() == ["fp8"]


def test_a_file_that_decayed_in_the_store_is_found_by_the_copy(store, monkeypatch):
    monkeypatch.setattr(digests, "ALWAYS_HASHED_BYTES", 0)
    release = build_release(store, "decayed")
    (file := release.folder / "report.html").chmod(0o644)
    file.write_text("noise")
    # Decay changes none of a file's times, so the digest that was remembered still seems right.
    digests.remember_digest(file, files.file_state(file), release.files["report.html"])
    with pytest.raises(Unavailable, match="differs from the release"):
        copy_release(release, OUT, SENDER)
    assert not build_release(store, "decayed").reused


def edit_before(step, monkeypatch):
    original = getattr(folder, step)

    def edited(*arguments):
        (OUT / "layout/README.md").write_text("Mine.")
        original(*arguments)

    monkeypatch.setattr(folder, step, edited)


def test_an_edit_during_the_copy_is_refused(release, later, monkeypatch):
    copy_release(release, OUT, SENDER)
    edit_before("_verify", monkeypatch)
    with pytest.raises(Refusal, match=r"README\.md"):
        copy_release(later, OUT, SENDER)
    assert copied()["layout/README.md"] == b"Mine."


def test_an_edit_at_the_last_moment_is_kept_beside_the_output(release, later, monkeypatch):
    copy_release(release, OUT, SENDER)
    edit_before("swap_in", monkeypatch)
    copy_release(later, OUT, SENDER)
    (kept,) = Path("out").glob("fp8.kept-*")
    assert contents(kept) == {"layout/README.md": b"Mine."}


@pytest.fixture(scope="module")
def small_process():
    """A process without torch, which is many times quicker to fork than this one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize("can_exchange", [True, False])
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stop_at_any_step_leaves_the_old_copy_or_the_new(
    release, later, small_process, monkeypatch, stop, can_exchange
):
    if not can_exchange:
        monkeypatch.setattr(swap, "_exchange", lambda *_: False)
    whole, seen = [contents(release.folder), contents(later.folder)], set()
    for step in itertools.count():
        copy_release(release, OUT, SENDER)
        assert not [name for name in beside() if name != "fp8" and contents(Path("out", name))]
        copy = (later, OUT.absolute(), can_exchange)
        if not small_process.submit(is_stopped, *copy, stop, step).result():
            break
        if stop == signal.SIGKILL and not can_exchange:
            check_folder(OUT, SENDER)  # The next run begins with this.
        seen.add(whole.index(copied()))
    assert seen == {0, 1}
