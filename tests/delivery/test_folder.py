from pathlib import Path

import pytest

from quant_pipeline.delivery.folder import copy_release, output_folder
from quant_pipeline.errors import Refusal


@pytest.mark.parametrize("place", ["/proc/absent/x", "new/" + "x" * 300, "loop", "file/x"])
def test_a_folder_that_cannot_be_made_is_refused_first(release, place):
    Path("loop").symlink_to("loop")
    Path("file").touch()
    with pytest.raises(Refusal, match="another --output"):
        output_folder(Path(place, "fp8"))


def test_a_link_is_followed_and_the_copy_is_writable(release):
    Path("out").mkdir()
    Path("out/fp8").symlink_to("../elsewhere")
    copy_release(release, output_folder(Path("out/fp8")))
    assert Path("out/fp8").is_symlink()
    assert Path("elsewhere/layout/weights").stat().st_mode & 0o200


@pytest.mark.parametrize("points_at", ["../../0123abcd", "absent", None])
def test_a_rerun_removes_no_link_or_folder_of_the_users(release, points_at):
    copy_release(release, output_folder(Path("out/fp8")))
    mine = Path("out/fp8/mine")
    mine.symlink_to(points_at) if points_at else mine.mkdir()
    with pytest.raises(Refusal, match="holds mine"):
        output_folder(Path("out/fp8"))
