import pytest

from quant_pipeline.store.artifacts import Store
from tests.assets.conftest import model as model
from tests.assets.conftest import quick as quick
from tests.assets.conftest import text as text
from tests.release.delivery.helpers import build_release


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Store(str(tmp_path / "store"))


@pytest.fixture
def release(store):
    return build_release(store, "first")


@pytest.fixture
def later(store):
    """Each of its files differs from the first release's, and it has one shard fewer."""
    return build_release(store, "later", shards=1)
