import pytest

from tests.graph.conftest import model as model
from tests.graph.conftest import quick as quick
from tests.graph.conftest import text as text


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANT_PIPELINE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"
