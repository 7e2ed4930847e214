"""Keeps every test away from the user's history and store, and off the network's side channels."""

import gc
import os

import pytest

from tests.quick_sqlite import reuse_engines

# Set at import, because libraries read these when they are first imported.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DAGSTER_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    TOKENIZERS_PARALLELISM="false",
)
for name in [name for name in os.environ if name.startswith("QUANT_PIPELINE_")]:
    # GPU tests reach the engines that the user has configured.
    if not name.startswith("QUANT_PIPELINE_ENGINE"):
        del os.environ[name]
os.environ.pop("DAGSTER_HOME", None)
gc.set_threshold(100_000)  # As the command line does, for quicker imports.


def pytest_collection_finish():
    """Keep the garbage collector from scanning every imported library again and again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def quick_sqlite():
    with pytest.MonkeyPatch.context() as patch:
        reuse_engines(patch)
        yield


@pytest.fixture(scope="session", autouse=True)
def temporary_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("home")
        patch.setenv("QUANT_PIPELINE_HOME", str(folder))
        yield folder
