from pathlib import Path

import pytest

from quant_pipeline.errors import Refusal
from quant_pipeline.stages.copies import copy_release, output_folder
from tests.assets.helpers import invoke


@pytest.fixture
def release(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "release/layout").mkdir(parents=True)
    (tmp_path / "release/layout/weights").write_text("weights")
    (tmp_path / "release/layout/weights").chmod(0o444)
    return tmp_path / "release"


@pytest.mark.parametrize("url", ["s3://bucket/x", "hf://org/x", "GS://bucket", "https://x.org/y"])
def test_a_url_is_refused_and_makes_no_folder(release, url):
    with pytest.raises(Refusal, match="local folder"):
        output_folder(Path(url), "fp8")
    assert list(Path.cwd().iterdir()) == [release]


@pytest.mark.parametrize("place", ["/proc/absent/x", "new/" + "x" * 300, "loop", "file/x"])
def test_a_folder_that_cannot_be_made_is_refused_first(release, place):
    Path("loop").symlink_to("loop")
    Path("file").touch()
    with pytest.raises(Refusal, match="another --output"):
        output_folder(Path(place), "fp8")


def test_a_link_is_followed_and_the_copy_is_writable(release):
    Path("out").mkdir()
    Path("out/fp8").symlink_to("../elsewhere")
    copy_release(release, output_folder(Path("out"), "fp8"))
    assert Path("out/fp8").is_symlink()
    assert Path("elsewhere/layout/weights").stat().st_mode & 0o200


@pytest.mark.parametrize("points_at", ["../../release", "absent", None])
def test_a_rerun_removes_no_link_or_folder_of_the_users(release, points_at):
    copy_release(release, output_folder(Path("out"), "fp8"))
    mine = Path("out/fp8/mine")
    mine.symlink_to(points_at) if points_at else mine.mkdir()
    with pytest.raises(Refusal, match="holds mine"):
        output_folder(Path("out"), "fp8")


def test_plan_refuses_the_output_that_run_would(tmp_path):
    done = invoke("plan", tmp_path, "--format", "fp8", "--output", "s3://bucket/x")
    assert done.exit_code == 2 and "local folder" in done.stderr
