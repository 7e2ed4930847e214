import pytest

from quant_pipeline.store.artifacts import Store
from tests.servers import minio as minio


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def store(request, tmp_path):
    """Every promise of the store is tested on both kinds."""
    if request.param == "folder":
        return Store(str(tmp_path / "store"))
    return Store(request.getfixturevalue("minio").new_bucket() + "/store")
