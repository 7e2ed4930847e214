import pytest

from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.fs import files
from quant_pipeline.release.delivery.bucket import check_prefix, upload_release
from tests.release.delivery.helpers import SENDER, sender
from tests.servers import minio as minio

pytestmark = pytest.mark.slow


def test_an_upload_that_breaks_off_is_not_current_and_resumes(minio, release, later, monkeypatch):
    url, upload, sent = minio.new_bucket(), files.upload, []
    first = upload_release(release, url, SENDER, ["layout"])

    def break_once(source, target):
        sent.append(source.name)
        if len(sent) == 2:
            raise KeyboardInterrupt
        upload(source, target)

    def current():
        return files.read_json(files.locate(url) / "current.json")["checkpoints"]["layout"]

    monkeypatch.setattr(files, "upload", break_once)
    release = later
    with pytest.raises(KeyboardInterrupt):
        upload_release(release, url, SENDER, ["layout"])
    assert current() == f"{first}/layout"
    second = upload_release(release, url, SENDER, ["layout"])
    assert current() == f"{second}/layout" and sent.count("1.safetensors") == 1
    assert files.list_files(files.locate(second)).keys() == release.files.keys()


@pytest.mark.parametrize("is_first", [True, False])
def test_a_run_that_loses_a_race_looks_again(minio, release, later, monkeypatch, is_first):
    url, replace = minio.new_bucket(), files.replace_object
    trial = sender(is_trial=True)
    if not is_first:
        upload_release(release, url, trial, ["layout"])

    def publish_first(*arguments):
        monkeypatch.setattr(files, "replace_object", replace)
        upload_release(release, url, SENDER, ["layout"])
        return replace(*arguments)

    monkeypatch.setattr(files, "replace_object", publish_first)
    with pytest.raises(Refusal, match="a trial does not replace"):
        upload_release(later, url, trial, ["layout"])
    assert files.read_json(files.locate(url) / "current.json")["files"] == release.files


def test_an_edit_to_an_earlier_release_survives_a_rollback(minio, release, later):
    url = minio.new_bucket()
    card = files.locate(upload_release(release, url, SENDER, ["layout"])) / "layout/README.md"
    upload_release(later, url, SENDER, ["layout"])
    card.write_text("Mine.")
    with pytest.raises(Refusal, match=r"README\.md in .* has been changed"):
        upload_release(release, url, SENDER, ["layout"])
    assert card.read_text() == "Mine."


def test_a_place_that_is_not_ours_is_refused(minio, release):
    url = minio.new_bucket()
    with pytest.raises(Unavailable, match="Check the bucket"):
        check_prefix("s3://absent-bucket/x", SENDER)
    upload_release(release, f"{url}/x", SENDER, ["layout"])
    with pytest.raises(Refusal, match="holds org/tiny in fp8"):
        check_prefix(f"{url}/x", sender(model="org/other"))
    with pytest.raises(Refusal, match="no earlier --output"):
        check_prefix(url, SENDER)
