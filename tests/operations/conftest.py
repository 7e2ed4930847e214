import pytest

from tests.assets.conftest import model as model
from tests.assets.conftest import quick as quick
from tests.assets.conftest import text as text


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANT_PIPELINE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"
