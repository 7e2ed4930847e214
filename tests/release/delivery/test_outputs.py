"""One rule serves every kind of output: only our own unchanged files are replaced."""

import re

import pytest

from quant_pipeline.errors import Refusal
from quant_pipeline.release.delivery.outputs import check_output, deliver
from quant_pipeline.release.delivery.record import RECORD
from quant_pipeline.schema.request import Request
from quant_pipeline.store.releases import last_delivered, note_delivery
from tests.release.delivery.helpers import KINDS, contents, new_output
from tests.servers import minio as minio
from tests.writable_hub import hub as hub


@pytest.fixture(params=KINDS)
def output(request):
    return new_output(request.param, request)


@pytest.fixture
def send(store, output):
    def send(release, model="org/tiny", is_trial=False):
        asked = Request(
            model=model, revision="a", format="fp8", engine=["transformers"], output=output.url
        )
        if release is None:
            return check_output(store, asked, is_trial)
        return deliver(store, asked, release, {"transformers": "layout"}, is_trial)

    return send


@pytest.mark.parametrize("name", ["README.md", "2.safetensors", "notes.txt", RECORD])
def test_an_edit_is_refused_by_name_and_kept(output, send, release, later, name):
    send(release)
    # Each edit keeps the file's size, and in a folder its modification time too.
    if name == RECORD:
        output.write(name, output.read_record().replace(b"README", b"READMY"))
    else:
        output.write(name, output.served().get(name, b"mine").upper())
    before = output.everything()
    for attempt in (None, release, later):
        with pytest.raises(Refusal, match=r"\.json" if name == RECORD else re.escape(name)):
            send(attempt)
    assert output.everything() == before


def test_a_deleted_file_is_restored_and_a_stale_one_is_not_served(output, send, release, later):
    send(release)
    output.delete("README.md")
    send(release)
    assert output.served() == contents(release.folder / "layout")
    send(later)
    assert output.served() == contents(later.folder / "layout")


def test_a_file_managers_litter_is_neither_in_the_way_nor_removed(output, send, release, later):
    send(release)
    output.write(".DS_Store", b"icons")
    send(later)
    assert output.served()["README.md"] == b"later layout/README.md"
    assert b"icons" in output.everything().values()


@pytest.mark.parametrize("model", ["/private/other", "/elsewhere/tiny"])
@pytest.mark.parametrize("is_trial", [False, True])
def test_another_model_is_refused(output, send, release, later, model, is_trial):
    send(release, "/private/tiny")
    before = output.everything()
    with pytest.raises(Refusal, match="holds tiny in fp8"):
        send(later, model, is_trial)
    assert output.everything() == before and b"private" not in output.read_record()


def test_a_trial_replaces_only_a_trial(output, send, release, later):
    send(release, is_trial=True)
    send(later, is_trial=True)
    send(later)
    with pytest.raises(Refusal, match="a trial does not replace"):
        send(release, is_trial=True)
    assert output.served() == contents(later.folder / "layout")


def test_a_file_that_was_put_in_the_store_is_not_released(output, send, release):
    (release.folder / "layout/notes.txt").write_text("mine")
    send(release)
    assert "notes.txt" not in output.served()


def test_a_folder_is_one_place_however_it_is_spelled(store, tmp_path):
    (tmp_path / "link").symlink_to("out")
    note_delivery(store, "out/fp8", "key")
    assert last_delivered(store, str(tmp_path / "link/fp8")) == "key"
