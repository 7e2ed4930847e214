import pytest

from quant_pipeline.delivery.bucket import check_prefix, upload_release
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.fs import files
from tests.servers import minio as minio

pytestmark = pytest.mark.slow
OWNER = {"model": "org/tiny", "format": "fp8"}


def test_an_upload_that_breaks_off_is_not_current_and_resumes(minio, release, monkeypatch):
    url, upload, sent = minio.new_bucket(), files.upload, []
    first = upload_release(release, url, OWNER, ["layout"])

    def break_once(source, target):
        sent.append(source.name)
        if len(sent) == 2:
            raise KeyboardInterrupt
        upload(source, target)

    def current():
        return files.read_json(files.locate(url) / "current.json")["checkpoints"]["layout"]

    monkeypatch.setattr(files, "upload", break_once)
    release = release.rename(release.with_name("4567abcd"))
    with pytest.raises(KeyboardInterrupt):
        upload_release(release, url, OWNER, ["layout"])
    assert current() == f"{first}/layout"
    second = upload_release(release, url, OWNER, ["layout"])
    assert current() == f"{second}/layout" and sent.count("1.safetensors") == 1
    assert files.list_files(files.locate(second)).keys() == files.list_files(release).keys()


def test_a_place_that_is_not_ours_is_refused(minio, release):
    url = minio.new_bucket()
    with pytest.raises(Unavailable, match="Check the bucket"):
        check_prefix("s3://absent-bucket/x", OWNER)
    upload_release(release, f"{url}/x", OWNER, ["layout"])
    with pytest.raises(Refusal, match="holds org/tiny in fp8"):
        check_prefix(f"{url}/x", OWNER | {"model": "org/other"})
    with pytest.raises(Refusal, match="no earlier --output"):
        check_prefix(url, OWNER)
