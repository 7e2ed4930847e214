import pytest


@pytest.fixture
def watch(tmp_path, monkeypatch):
    """Write the watch list."""
    path = tmp_path / "watch.yaml"
    monkeypatch.setenv("QUANT_PIPELINE_WATCHLIST", str(path))
    return lambda text: path.write_bytes(text if isinstance(text, bytes) else text.encode())
