"""Keeps every test away from the user's history and store, and off the network's side channels."""

import gc
import os

import pytest

from tests import quick_sqlite, shortcuts

# Set at import, because libraries read these when they are first imported.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DAGSTER_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    TOKENIZERS_PARALLELISM="false",
    # oneDNN compiles a kernel for each shape, which takes ten times as long as a tiny product.
    ONEDNN_PRIMITIVE_CACHE_CAPACITY="4096",
    LRU_CACHE_CAPACITY="4096",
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
def nothing_done_twice():
    with pytest.MonkeyPatch.context() as patch:
        quick_sqlite.reuse_engines(patch)
        shortcuts.remember_versions(patch)
        shortcuts.reuse_pictures(patch)
        yield


@pytest.fixture(scope="module")
def real_pictures():
    """Render every plot from its own figures, for a module that looks at the pictures."""
    with pytest.MonkeyPatch.context() as patch:
        shortcuts.render_every_picture(patch)
        yield


@pytest.fixture(scope="module")
def light_runs():
    """Skip the rehearsal and shorten the sample answers, for a module that tests neither."""
    with pytest.MonkeyPatch.context() as patch:
        shortcuts.lighten_runs(patch)
        yield


@pytest.fixture
def light_run(monkeypatch):
    """The same, for one test."""
    shortcuts.lighten_runs(monkeypatch)


@pytest.fixture(scope="session", autouse=True)
def temporary_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("home")
        patch.setenv("QUANT_PIPELINE_HOME", str(folder))
        yield folder
