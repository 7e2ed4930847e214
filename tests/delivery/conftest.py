import pytest

from tests.assets.conftest import model as model
from tests.assets.conftest import quick as quick
from tests.assets.conftest import text as text


@pytest.fixture
def release(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "0123abcd"
    (folder / "layout").mkdir(parents=True)
    for name in ("layout/1.safetensors", "layout/2.safetensors", "layout/weights", "report.html"):
        (folder / name).write_text(name)
        (folder / name).chmod(0o444)
    return folder
